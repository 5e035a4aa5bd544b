"""Batches the LM head over a draft window, since reading its weights is most of its cost."""

from collections import deque
from typing import Any

import torch
from torch import nn

from tepals.client.speculation.lookahead import Lookahead


class WindowHead:
    """Stands in for the head during one generation. With a token's logits, it makes those of the drafts that follow.

    Logits that were made ahead are used only for the very input that a later call brings, so they change no output.
    """

    def __init__(self, head: nn.Module, norm: nn.Module, lookahead: Lookahead) -> None:
        self._head = head
        self._norm = norm
        self._lookahead = lookahead
        self._ready = deque[tuple[torch.Tensor, torch.Tensor]]()  # inputs of the head, and their logits

    def __call__(self, states: torch.Tensor) -> Any:
        if self._ready and torch.equal(self._ready[0][0], states):
            return self._ready.popleft()[1]
        self._ready.clear()
        if len(outputs := self._lookahead.likely_outputs()) < 2:
            return self._head(states)
        inputs = [self._norm(output.to(states.device)) for output in outputs]
        if not torch.equal(inputs[0], states):  # the family does more than normalise between its blocks and its head
            return self._head(states)
        logits = self._head(torch.cat(inputs, 1)).split(1, 1)
        self._ready.extend(zip(inputs[1:], logits[1:], strict=True))
        return logits[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)
