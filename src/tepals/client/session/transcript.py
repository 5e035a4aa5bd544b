"""The token ids of a session's conversation, which a later `generate` continues. Servers see only hidden states."""

import torch


class Transcript:
    def __init__(self) -> None:
        self.ids: torch.Tensor | None = None  # [rows, length]. The last has been chosen, but not yet fed
        self.offset = 0  # the position of the first of them. Earlier ones were fed as embeddings, or by `step`
        self._valid_to = 0  # steps past this position fed something else

    def record(self, ids: torch.Tensor | None, offset: int, position: int) -> None:
        """Sets the conversation, of which the session holds all up to `position`."""
        self.ids, self.offset, self._valid_to = ids, offset, position

    def rewind(self, position: int, *, trim: bool) -> None:
        """Follows the session back. With `trim`, the ids from `position` on are forgotten."""
        if trim:
            if self.ids is not None and position < self._valid_to:
                self.ids = self.ids[:, : max(0, position - self.offset)]
            self.offset = min(self.offset, position)
        self._valid_to = min(self._valid_to, position)

    def resume(self, position: int) -> torch.Tensor | None:
        """The ids to show transformers, to continue a session that stands at `position`. Those before are dropped."""
        fed = position - self.offset
        if self.ids is None or position > self._valid_to or not 0 <= fed <= self.ids.shape[1]:
            self.record(None, position, position)
        elif self.offset:
            # transformers takes either all the ids, or only those that it is to feed; the first ones are unknown.
            self.record(self.ids[:, fed:], position, position)
        return self.ids if self.ids is not None and self.ids.numel() else None
