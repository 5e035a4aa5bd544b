"""transformers' own `generate`, run in a session, so that one call can continue another."""

import copy
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from tepals.client.hf.cache import RemoteCache
from tepals.client.hf.forward import RemoteDecoder
from tepals.client.session.session import InferenceSession
from tepals.client.speculation.drafting import Drafting, looking_ahead
from tepals.client.speculation.proposers import USUAL_TOP_K, SamplerState
from tepals.core.errors import InvalidRequestError

CACHE_OPTIONS = {"use_cache": True, "cache_implementation": None}

Setting = Callable[[str], Any]


class RemoteGeneration(RemoteDecoder):
    """Mixed into a family's language model, such as `LlamaForCausalLM`."""

    generation_config: Any

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        *args: Any,
        session: InferenceSession | None = None,
        **kwargs: Any,
    ) -> Any:
        """As transformers documents it. In a session, it returns only this call's inputs and the new tokens."""
        if inputs is None:
            inputs = kwargs.pop("input_ids", None)
        if inputs is not None and (not isinstance(inputs, torch.Tensor) or inputs.ndim != 2):
            raise InvalidRequestError("The inputs of generate must be token ids, in a tensor of shape [batch, length]")
        # These choose how a local model keeps its cache. They change no token, and ours is on the servers.
        kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_OPTIONS}
        setting = partial(_setting, dict(kwargs), generation_config, self.generation_config)
        if kwargs.get("assistant_tokenizer") is not None:
            raise InvalidRequestError("The assistant_model must have this model's tokenizer. Drop assistant_tokenizer")
        lookups = setting("prompt_lookup_num_tokens")
        most = kwargs.pop("num_assistant_tokens", setting("num_assistant_tokens") or lookups)
        drafting = Drafting.asked(self, kwargs.pop("assistant_model", None), most, lookups is not None)
        if generation_config is not None:
            generation_config = copy.deepcopy(generation_config)
            vars(generation_config).update(CACHE_OPTIONS)
        if lookups is not None:
            # transformers would speculate itself: a trip at a time, and with other random draws.
            kwargs["prompt_lookup_num_tokens"] = None

        def run(ids: torch.Tensor | None, cache: Any) -> Any:
            # Anything else that calls the model meanwhile, as guidance does, must not step this session.
            text = ids[0].tolist() if drafting.most and ids is not None and len(ids) else []
            with (
                self.use_session(None),
                looking_ahead(self, cache, drafting, text, _dice(setting), _end(setting, cache, ids)),
            ):
                stock: Any = super(RemoteGeneration, self)
                return stock.generate(ids, generation_config, *args, cache=cache, **kwargs)

        if (cache := kwargs.pop("cache", kwargs.pop("past_key_values", None))) is not None:
            return run(inputs, cache)
        if session := session or self.active_session:
            self.remote_blocks.check_owns(session)
            if session.position and inputs is not None and kwargs.get("attention_mask") is None:
                kwargs["attention_mask"] = _inferred_mask(inputs, setting)
            return _continue(self, session, inputs, kwargs, run)
        session = self.inference_session()
        try:
            return run(inputs, RemoteCache(session))
        finally:
            session.release()


def keeping_the_session(prepare: Any) -> Any:
    """Phi-3 drops its cache when a text outgrows its short range. It must begin again in the same session."""

    @wraps(prepare)
    def prepare_in_session(*args: Any, **kwargs: Any) -> Any:
        inputs, cache = prepare(*args, **kwargs), kwargs.get("cache")
        if isinstance(cache, RemoteCache) and inputs.get("cache") is None:
            if cache.session.ids_offset:
                raise InvalidRequestError("The model must now reread its text, but this session began with embeddings")
            cache.session.rewind(0)
            inputs["cache"] = cache
        return inputs

    return prepare_in_session


def _continue(decoder: Any, session: InferenceSession, inputs: torch.Tensor | None, kwargs: Any, run: Any) -> Any:
    """Shows transformers the whole conversation, of which it feeds only what the servers have not seen."""
    embeds = kwargs.get("inputs_embeds")
    earlier = _earlier_ids(session)
    if earlier is None:
        ids, skipped = inputs, 0
    else:
        if inputs is not None and len(inputs) != len(earlier):
            raise InvalidRequestError(f"The inputs have {len(inputs)} rows, but the conversation has {len(earlier)}")
        ids, skipped = earlier if inputs is None else torch.cat([earlier.to(inputs), inputs], 1), earlier.shape[1]
    if session.position or earlier is not None:
        if ids is None or embeds is not None:
            raise InvalidRequestError("This session has begun, so generate needs token ids to continue it")
        # The last token is always fed, as its logits choose the next.
        session.rewind(min(session.position, session.ids_offset + ids.shape[1] - 1))
        new = 0 if inputs is None else inputs.shape[1]
        kwargs["attention_mask"] = _conversation_mask(session, ids, new, kwargs.get("attention_mask"))
    if skipped and kwargs.get("streamer") is not None:
        kwargs["streamer"] = _StreamerWithoutHistory(kwargs["streamer"], skipped)

    start, rows, cache = session.position, session.rows, RemoteCache(session, resuming=True)
    try:
        result = run(ids, cache)
        sequences = result if isinstance(result, torch.Tensor) else result.sequences
        given = 0 if ids is None else ids.shape[1]
        offset = session.ids_offset if embeds is None else embeds.shape[1] - given
        if cache.reordered:
            prompt = ids if embeds is None else embeds
            _go_back(session, offset + given, 1 if prompt is None else len(prompt))
            _feed_winners(decoder, cache, sequences[:, given:-1])
    except BaseException:
        _go_back(session, start, rows)
        raise
    session.rewind(min(session.position, offset + sequences.shape[1] - 1))
    session.ids_offset, session.output_ids = offset, sequences.clone()
    if isinstance(result, torch.Tensor):
        return result[:, skipped:]
    result.sequences = sequences[:, skipped:]
    return result


@torch.no_grad()
def _feed_winners(decoder: Any, cache: RemoteCache, ids: torch.Tensor) -> None:
    """Beam search leaves the cache with the beams that were still running, which need not be those that won."""
    cache.batch_repeat_interleave(len(ids) // cache.session.rows)
    if ids.numel():
        position_ids = cache.session.attention_mask().sum(1, keepdim=True) + torch.arange(ids.shape[1])
        decoder(
            input_ids=ids.to(decoder.device),
            position_ids=position_ids.to(decoder.device),
            cache=cache,
            logits_to_keep=1,
        )


def _earlier_ids(session: InferenceSession) -> torch.Tensor | None:
    """The tokens of the conversation that transformers is to see."""
    ids, fed = session.output_ids, session.position - session.ids_offset
    if ids is None or not session.follows_output_ids or not 0 <= fed <= ids.shape[1]:
        session.ids_offset, session.output_ids = session.position, None
    elif session.ids_offset:
        # transformers takes either all the ids, or only those that it is to feed; the first ones are unknown.
        session.ids_offset, session.output_ids = session.position, ids[:, fed:]
    return session.output_ids if session.output_ids is not None and session.output_ids.numel() else None


def _setting(kwargs: dict[str, Any], given: Any, own: Any, name: str) -> Any:
    values = [kwargs.get(name), getattr(given, name, None), getattr(own, name, None)]
    return next((value for value in values if value is not None), None)


def _dice(setting: Setting) -> SamplerState | None:
    if not setting("do_sample"):
        return None
    top_k = USUAL_TOP_K if setting("top_k") is None else setting("top_k")
    return SamplerState(
        generator=torch.default_generator,
        temperature=setting("temperature") or 1.0,
        top_k=top_k,
        top_p=setting("top_p") or 1.0,
    )


def _end(setting: Setting, cache: Any, ids: torch.Tensor | None) -> int:
    """The position after the last that will be fed, if it is plain to see."""
    if ids is None or not isinstance(new := setting("max_new_tokens"), int) or not isinstance(cache, RemoteCache):
        return sys.maxsize
    return max(cache.session.ids_offset + ids.shape[1], cache.session.position) + new - 1


def _inferred_mask(ids: torch.Tensor, setting: Setting) -> torch.Tensor | None:
    """As transformers does for a first call: the pad token is padding, unless it also ends sequences."""
    pad, ends = setting("pad_token_id"), setting("eos_token_id")
    return None if pad is None or (ends is not None and pad in torch.as_tensor(ends).flatten()) else (ids != pad).long()


def _conversation_mask(
    session: InferenceSession, ids: torch.Tensor, new: int, given: torch.Tensor | None
) -> torch.Tensor:
    """The caller's mask may cover all of the conversation, or only the `new` inputs."""
    total = session.ids_offset + ids.shape[1]
    if session.position and session.rows != len(ids):
        raise InvalidRequestError(f"The inputs have {len(ids)} rows, but the session holds {session.rows}")
    if given is not None and given.shape not in ((len(ids), new), (len(ids), total)):
        raise InvalidRequestError(f"attention_mask must have the shape [{len(ids)}, {new}], not {list(given.shape)}")
    mask = torch.ones(len(ids), total, dtype=torch.long, device=ids.device)
    if session.position:
        mask[:, : session.position] = session.attention_mask()
    if given is not None:
        mask[:, total - given.shape[1] :] &= given.to(mask)
    return mask


def _go_back(session: InferenceSession, position: int, rows: int) -> None:
    """Returns to a position at which there were `rows` rows, before they fanned out into beams or samples."""
    session.rewind(min(position, session.position))
    if session.position and session.rows != rows:
        session.reorder(torch.arange(rows) * (session.rows // rows))


class _StreamerWithoutHistory:
    """transformers begins by streaming its whole prompt, which here includes the earlier calls."""

    def __init__(self, streamer: Any, skipped: int) -> None:
        self._streamer, self._skipped = streamer, skipped

    def put(self, ids: torch.Tensor) -> None:
        self._streamer.put(ids[..., self._skipped :])
        self._skipped = 0

    def end(self) -> None:
        self._streamer.end()
