"""`forward`: the family's own, which embeds the tokens and makes the logits, with the swarm in place of its layers."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import nn

from tepals.client.hf.cache import RemoteCache
from tepals.client.session.sequential import RemoteSequential
from tepals.client.session.session import InferenceSession
from tepals.client.session.step_inputs import gather_inputs
from tepals.client.training.prompt_tuning import TunedPrompt
from tepals.client.training.trainable import Trainable
from tepals.core.errors import InvalidRequestError
from tepals.model.families.block_spec import has_block_spec
from tepals.model.families.introspect import (
    CACHE_KEY,
    CountingCache,
    Labels,
    Layer,
    parent_of,
    remote_layer_stubs,
    with_layers,
)
from tepals.model.families.traits import traits_of
from tepals.model.states.inputs import check_positions

_ON_THE_SERVERS = ("output_attentions", "output_router_logits")
_FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f", "final_norm", "layer_norm")
_MEDIA = ("pixel_values", "input_features", "mm_encoder_outputs", "encoder_hidden_states")


class RemoteDecoder(Trainable):
    """Mixed into a family's base model and its language model, such as `LlamaModel` and `LlamaForCausalLM`."""

    stock_class: Any
    layer_labels: list[Labels]
    layer_results: int
    idle_layers: list[Layer]  # stand-ins for all blocks but the first, which pass their input on

    @property
    def remote_blocks(self) -> RemoteSequential:
        blocks: RemoteSequential = attrgetter(self.layers_path)(self)
        return blocks

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        """A new session. Inside its `with` block, `forward` and `generate` continue one conversation."""
        return self.remote_blocks.inference_session(max_length)

    def use_session(self, session: InferenceSession | None) -> AbstractContextManager[InferenceSession | None]:
        return self.remote_blocks.use_session(session)

    @property
    def active_session(self) -> InferenceSession | None:
        return self.remote_blocks.active_session

    def __getattr__(self, name: str) -> Any:
        """Petals' names for the parts, which are the same in every family."""
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name == "transformer":
                return self._module()._modules.get(self.stock_class.base_model_prefix, self)
            if name == "h":
                return self.remote_blocks
            if name == "word_embeddings":
                return self.get_input_embeddings()
            if name == "word_embeddings_layernorm":
                return nn.Identity()
            if name == "ln_f":
                parts = dict(parent_of(self, self.layers_path).named_children())  # type: ignore[arg-type]
                return next((parts[each] for each in _FINAL_NORMS if each in parts), nn.Identity())
            raise

    def run_remotely(self, **kwargs: Any) -> Any:
        """Runs the stock forward on a twin of the model whose first layer is the swarm, and whose others do nothing."""
        blocks, use_cache, position_ids = self.remote_blocks, kwargs.get("use_cache"), kwargs.get("position_ids")
        cache, attention_mask = kwargs.pop("past_key_values", kwargs.pop("cache", None)), kwargs.get("attention_mask")
        rows, length = self._check_tokens(kwargs.get("input_ids"), kwargs.get("inputs_embeds"), kwargs)
        if cache is not None and not isinstance(cache, RemoteCache):
            raise InvalidRequestError(
                f"The KV cache is on the servers, so a {type(cache).__name__} cannot be used. Pass the cache that an "
                "earlier call returned, or use inference_session()"
            )
        # As locally, a call returns a cache unless told not to. Unless it was asked for, it holds no server's pages.
        is_one_off = cache is None and blocks.active_session is None and not use_cache
        if cache is None:
            cache = RemoteCache(blocks.active_session or blocks.inference_session())
        session = cache.session
        blocks.check_owns(session)
        prompt = TunedPrompt(self.base_model, session.position)
        if prompt.fed and not length:
            raise InvalidRequestError("A tuned prompt needs at least one token after it")
        check_positions(self.config, prompt.length + session.position + length, position_ids)
        cache.before_step(rows)
        mask = _new_part(attention_mask, session, rows, length)
        if (
            use_cache is False
            and attention_mask is None
            and position_ids is not None
            and (position_ids.diff() != 1).any()
        ):
            raise InvalidRequestError("These position_ids pack several sequences into a row. Give each its own row")

        # Some families work out positions from the mask, on this side of the blocks.
        whole_mask = _whole_mask(session, mask, rows, length)
        kwargs["attention_mask"] = None if whole_mask is None else whole_mask.to(self.device)
        kwargs[CACHE_KEY] = None if is_one_off and use_cache is False else cache
        by_block, states = _is_set("output_hidden_states", kwargs, self.config), list[torch.Tensor]()
        mask, position_ids = prompt.mask(mask), prompt.positions(position_ids, kwargs["attention_mask"], length)

        def remote_layers(hidden: torch.Tensor) -> torch.Tensor:
            if cache.lookahead is not None:
                is_plain = not by_block and (mask is None or bool(mask.all()))
                token = _single_token(kwargs.get("input_ids"), position_ids, session.position) if is_plain else None
                if (output := cache.lookahead.step(token, hidden)) is not None:
                    return output.to(hidden.device)
            given = None if is_one_off else session, hidden, prompt.deep, mask, position_ids
            states[:] = [hidden, *blocks.run(*given, prefix=prompt.fed, by_block=by_block, keep=self._kept(kwargs))]
            if is_one_off and length and use_cache is not False:
                session.assume(gather_inputs(hidden, mask, position_ids, prompt.deep), prompt.fed)
            unwanted = hidden.shape[1] - states[-1].shape[1]
            return nn.functional.pad(states[-1], (0, 0, unwanted, 0)) if unwanted else states[-1]

        twin = self._twin(remote_layers)
        if not (prompt.length or by_block):
            if cache.head is not None:
                vars(twin)["lm_head"] = cache.head
            result = twin.forward(**kwargs)
            if cache.lookahead is not None and (logits := getattr(result, "logits", None)) is not None:
                cache.lookahead.anticipate(logits)
            return result
        decoder = parent_of(twin, self.layers_path)
        stock = decoder.forward

        def decode(*args: Any, **given: Any) -> Any:
            given |= dict(zip(inspect.signature(stock).parameters, args, strict=False))
            as_tuple = given.get("return_dict") is False
            given |= {"return_dict": True, "output_hidden_states": False}
            output = prompt.before(decoder, stock, position_ids, given)
            if by_block:  # as locally, the last has been through the final norm
                output.hidden_states = (*(each[:, prompt.fed :] for each in states[:-1]), output.last_hidden_state)
            return output.to_tuple() if as_tuple else output

        vars(decoder)["forward"] = decode
        return twin.forward(**kwargs)

    @torch.no_grad()
    def embed_tokens_at(self, tokens: Sequence[int], position: int) -> torch.Tensor:
        """What the first block would be fed. The stock forward runs that far, with whatever it does on the way."""
        ids = torch.tensor([tokens], device=self.base_model.device)
        if has_block_spec(self.config):  # these only look a token up, and granite then scales it
            rows = torch.as_tensor(self.get_input_embeddings()(ids))
            return rows * scale if (scale := getattr(self.config, "embedding_multiplier", None)) else rows

        def stop(hidden: torch.Tensor) -> NoReturn:
            raise _ReachedError(hidden)

        twin = self._twin(stop)
        cache = CountingCache(lambda: position)
        try:
            position_ids = torch.ones_like(ids).cumsum(1) + (position - 1)
            twin.forward(input_ids=ids, position_ids=position_ids, **{CACHE_KEY: cache})
        except _ReachedError as reached:
            return torch.as_tensor(reached.args[0])
        raise AssertionError("the model never called its blocks")

    def _twin(self, blocks: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """A shallow copy of the stock model, whose first layer calls `blocks`."""
        layers = remote_layer_stubs(blocks, self.layer_labels[:1], self.layer_results) + self.idle_layers
        return with_layers(self, self.layers_path, layers)  # type: ignore[arg-type]

    def _kept(self, kwargs: Any) -> int | None:
        """How many positions the head will look at, if it is only the last few."""
        keep = kwargs.get("logits_to_keep")
        return keep if type(keep) is int and keep > 0 and self.base_model is not self else None

    def _check_tokens(self, ids: torch.Tensor | None, embeds: torch.Tensor | None, kwargs: Any) -> tuple[int, int]:
        """Refuses inputs and options that a swarm cannot run. Returns the batch size and length."""
        for option in _ON_THE_SERVERS:
            if _is_set(option, kwargs, self.config):
                raise InvalidRequestError(f"{option} is not supported: those tensors stay on the servers")
        media = [name for name, value in kwargs.items() if name.startswith(_MEDIA) and value is not None and len(value)]
        if media and not traits_of(self.config).sees_images:
            raise InvalidRequestError(f"Through a swarm, {self.config.model_type} takes only text, and not {media[0]}")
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


class _ReachedError(Exception):
    """Carries the first block's input out of a forward that is to go no further."""


def _single_token(ids: torch.Tensor | None, position_ids: torch.Tensor | None, position: int) -> int | None:
    """The token, if a call has just one, at its natural position."""
    if ids is None or ids.shape != (1, 1) or (position_ids is not None and position_ids.tolist() != [[position]]):
        return None
    return int(ids)


def _is_set(option: str, kwargs: Any, config: Any) -> bool:
    return bool(getattr(config, option, False) if kwargs.get(option) is None else kwargs[option])


def _whole_mask(session: InferenceSession, new: torch.Tensor | None, rows: int, length: int) -> torch.Tensor | None:
    """The attention mask of the session and the new tokens together, or None if nothing is padded."""
    if not session.cursor.has_padding and (new is None or new.all()):
        return None
    earlier = [session.cursor.attention_mask()] if session.position and session.cursor.rows == rows else []
    return torch.cat([*earlier, torch.ones(rows, length) if new is None else new.cpu()], 1).long()


def _new_part(mask: torch.Tensor | None, session: InferenceSession, rows: int, length: int) -> torch.Tensor | None:
    """The part of the caller's mask that is for the new tokens. Servers remember the padding of earlier steps."""
    if mask is None:
        return None
    position = session.position
    if not isinstance(mask, torch.Tensor) or mask.shape not in ((rows, position + length), (rows, length)):
        raise InvalidRequestError(
            f"attention_mask must be a tensor of shape [{rows}, {position + length}], "
            f"not {list(getattr(mask, 'shape', [])) or type(mask).__name__}"
        )
    earlier, new = mask.tensor_split([mask.shape[1] - length], 1)
    if (
        earlier.numel()
        and rows == session.cursor.rows
        and not torch.equal(earlier.cpu() != 0, session.cursor.attention_mask())
    ):
        raise InvalidRequestError("attention_mask changes the padding of tokens that are already cached. Rewind first")
    return new
