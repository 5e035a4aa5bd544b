"""The client's half of a model: the stock decoder, with the swarm in place of its layers."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from tepals.client.cache import RemoteCache
from tepals.client.sequential import RemoteSequential
from tepals.client.session import InferenceSession, gather_inputs
from tepals.core.errors import InvalidRequestError
from tepals.model.families import family_of
from tepals.model.inputs import check_positions
from tepals.model.pruning import with_layers

_ON_THE_SERVERS = ("output_attentions", "output_hidden_states")


class SessionMethods:
    """What every distributed model has."""

    base_model: Any
    config: Any

    @property
    def remote_blocks(self) -> RemoteSequential:
        blocks: RemoteSequential = getattr(self.base_model, family_of(self.config.model_type).layers)
        return blocks

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        """A new session. Inside its `with` block, `forward` and `generate` continue one conversation."""
        return self.remote_blocks.inference_session(max_length)

    def use_session(self, session: InferenceSession | None) -> AbstractContextManager[InferenceSession | None]:
        return self.remote_blocks.use_session(session)

    @property
    def active_session(self) -> InferenceSession | None:
        return self.remote_blocks.active_session

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise InvalidRequestError("A distributed model holds no blocks, so saving it would give a broken checkpoint")


class RemoteDecoder(SessionMethods):
    """Mixed into a family's base model, such as `LlamaModel`."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        setattr(self, family_of(config.model_type).layers, nn.ModuleList())

    def __getattr__(self, name: str) -> Any:
        """Petals' names for the parts, which are the same in every family."""
        if name in ("h", "ln_f") and name not in vars(self)["_modules"]:
            family = family_of(self.config.model_type)
            name = family.layers if name == "h" else family.final_norm
        elif name == "word_embeddings":
            return self.get_input_embeddings()
        elif name == "word_embeddings_layernorm":
            return nn.Identity()
        return super().__getattr__(name)  # type: ignore[misc]

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        blocks = self.remote_blocks
        cache = kwargs.pop("past_key_values", cache)
        rows, length = self._check_tokens(input_ids, inputs_embeds, kwargs)
        if cache is not None and not isinstance(cache, RemoteCache):
            raise InvalidRequestError(
                f"The KV cache is on the servers, so a {type(cache).__name__} cannot be used. Pass the cache that an "
                "earlier call returned, or use inference_session()"
            )
        # As locally, a call returns a cache unless told not to. Unless it was asked for, it holds no server's pages.
        lone = cache is None and blocks.active_session is None and not use_cache
        if cache is None:
            cache = RemoteCache(blocks.active_session or blocks.inference_session())
        session = cache.session
        blocks.check_owns(session)
        check_positions(self.config, session.position + length, position_ids)
        cache.before_step(rows)
        mask = _new_part(attention_mask, session, rows, length)
        if (
            use_cache is False
            and attention_mask is None
            and position_ids is not None
            and (position_ids.diff() != 1).any()
        ):
            raise InvalidRequestError("These position_ids pack several sequences into a row. Give each its own row")

        def remote_layers(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            outputs = blocks.run(None if lone else session, hidden, None, mask, position_ids)
            if lone and length:
                session.assume(gather_inputs(hidden, mask, position_ids, None))
            return outputs

        twin = with_layers(self, [remote_layers])  # type: ignore[arg-type]
        return super(RemoteDecoder, twin).forward(  # type: ignore[misc]
            input_ids=input_ids,
            inputs_embeds=inputs_embeds,
            position_ids=position_ids,
            cache=None if lone and use_cache is False else cache,
            use_cache=use_cache,
            **kwargs,
        )

    def _check_tokens(self, ids: torch.Tensor | None, embeds: torch.Tensor | None, kwargs: Any) -> tuple[int, int]:
        """Returns the batch size and length."""
        for option in _ON_THE_SERVERS:
            if kwargs.get(option) or (kwargs.get(option) is None and getattr(self.config, option, False)):
                raise InvalidRequestError(f"{option} is not supported: those tensors stay on the servers")
        if embeds is not None and ids is None:
            if embeds.ndim != 3 or embeds.shape[2] != self.config.hidden_size:
                raise InvalidRequestError(
                    f"inputs_embeds must be [batch, length, {self.config.hidden_size}] (the model's hidden size), "
                    f"not {list(embeds.shape)}"
                )
            return embeds.shape[0], embeds.shape[1]
        if ids is None or embeds is not None:
            raise InvalidRequestError("Give exactly one of input_ids and inputs_embeds")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
            raise InvalidRequestError("input_ids must be an integer tensor of shape [batch, length]")
        if ids.numel() and not 0 <= ids.min() <= ids.max() < self.config.vocab_size:
            raise InvalidRequestError(
                f"input_ids run from {ids.min()} to {ids.max()}, but the vocabulary has {self.config.vocab_size} ids"
            )
        return ids.shape[0], ids.shape[1]


def _new_part(mask: torch.Tensor | None, session: InferenceSession, rows: int, length: int) -> torch.Tensor | None:
    """The servers remember the padding of earlier steps, so they need only the mask of this one."""
    if mask is None:
        return None
    position = session.position
    if not isinstance(mask, torch.Tensor) or mask.shape not in ((rows, position + length), (rows, length)):
        raise InvalidRequestError(
            f"attention_mask must be a tensor of shape [{rows}, {position + length}], "
            f"not {list(getattr(mask, 'shape', [])) or type(mask).__name__}"
        )
    earlier, new = mask.tensor_split([mask.shape[1] - length], 1)
    if earlier.numel() and rows == session.rows and not torch.equal(earlier.cpu() != 0, session.attention_mask()):
        raise InvalidRequestError("attention_mask changes the padding of tokens that are already cached. Rewind first")
    return new
