"""Lets one call of `generate` continue the last in a session, whose KV caches the servers have kept."""

from collections.abc import Callable
from typing import Any

import torch

from tepals.client.hf.cache import RemoteCache
from tepals.client.session.session import InferenceSession
from tepals.core.errors import InvalidRequestError
from tepals.model.families.introspect import CACHE_KEY

Generate = Callable[[torch.Tensor | None, RemoteCache], Any]


def continue_conversation(
    model: Any, session: InferenceSession, inputs: torch.Tensor | None, kwargs: dict[str, Any], generate: Generate
) -> Any:
    """Shows `generate` the whole conversation, of which it feeds only what the servers have not seen.

    `kwargs` are the options that it will be run with, and are changed to suit.
    """
    embeds, transcript = kwargs.get("inputs_embeds"), session.transcript
    earlier = transcript.resume(session.position)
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
        session.rewind(min(session.position, transcript.offset + ids.shape[1] - 1))
        new = 0 if inputs is None else inputs.shape[1]
        kwargs["attention_mask"] = _conversation_mask(session, ids, new, kwargs.get("attention_mask"))
    if skipped and kwargs.get("streamer") is not None:
        kwargs["streamer"] = _StreamerWithoutHistory(kwargs["streamer"], skipped)

    start, rows = session.position, session.cursor.rows
    cache = RemoteCache(session, resuming=True)
    try:
        result = generate(ids, cache)
        sequences = result if isinstance(result, torch.Tensor) else result.sequences
        given = 0 if ids is None else ids.shape[1]
        offset = transcript.offset if embeds is None else embeds.shape[1] - given
        if cache.reordered:
            prompt = ids if embeds is None else embeds
            _go_back(session, offset + given, 1 if prompt is None else len(prompt))
            _feed_winners(model, cache, sequences[:, given:-1])
    except BaseException:
        _go_back(session, start, rows)
        raise
    session.rewind(min(session.position, offset + sequences.shape[1] - 1))
    transcript.record(sequences.clone(), offset, session.position)
    if isinstance(result, torch.Tensor):
        return result[:, skipped:]
    result.sequences = sequences[:, skipped:]
    return result


@torch.no_grad()
def _feed_winners(model: Any, cache: RemoteCache, ids: torch.Tensor) -> None:
    """Feeds the beams that won. Beam search leaves the cache with those that were still running, which may differ."""
    cursor = cache.session.cursor
    cache.batch_repeat_interleave(len(ids) // cursor.rows)
    if ids.numel():
        position_ids = cursor.attention_mask().sum(1, keepdim=True) + torch.arange(ids.shape[1])
        given = {"input_ids": ids.to(model.device), "position_ids": position_ids.to(model.device), CACHE_KEY: cache}
        model(**given, logits_to_keep=1)


def _conversation_mask(
    session: InferenceSession, ids: torch.Tensor, new: int, given: torch.Tensor | None
) -> torch.Tensor:
    """The attention mask of the whole conversation. The one `given` may cover all of it, or only the `new` inputs."""
    total, cursor = session.transcript.offset + ids.shape[1], session.cursor
    if cursor.position and cursor.rows != len(ids):
        raise InvalidRequestError(f"The inputs have {len(ids)} rows, but the session holds {cursor.rows}")
    if given is not None and given.shape not in ((len(ids), new), (len(ids), total)):
        raise InvalidRequestError(f"attention_mask must have the shape [{len(ids)}, {new}], not {list(given.shape)}")
    mask = torch.ones(len(ids), total, dtype=torch.long, device=ids.device)
    if cursor.position:
        mask[:, : cursor.position] = cursor.attention_mask()
    if given is not None:
        mask[:, total - given.shape[1] :] &= given.to(mask)
    return mask


def _go_back(session: InferenceSession, position: int, rows: int) -> None:
    """Returns to a position at which there were `rows` rows, before they fanned out into beams or samples."""
    session.rewind(min(position, session.position))
    if session.position and session.cursor.rows != rows:
        session.reorder(torch.arange(rows) * (session.cursor.rows // rows))


class _StreamerWithoutHistory:
    """Leaves the earlier calls' tokens out of the prompt, which transformers streams first."""

    def __init__(self, streamer: Any, skipped: int) -> None:
        self._streamer = streamer
        self._skipped = skipped

    def put(self, ids: torch.Tensor) -> None:
        self._streamer.put(ids[..., self._skipped :])
        self._skipped = 0

    def end(self) -> None:
        self._streamer.end()
