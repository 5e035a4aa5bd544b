"""Hidden states that a server has passed to the next one, and whose copy for the client is still to come."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tepals.core.routing import RemoteSpan


@dataclass(eq=False)
class Debt:
    """One copy that a hop owes."""

    debtor: RemoteSpan
    value: torch.Tensor | None = None
    awaited_since: float | None = None  # by a session that has no hop of its own to time for it
    is_abandoned: bool = False  # the hop is gone, so it will never come
    is_audited: bool = False  # an audit waits for it, even after the session has ended


@dataclass(frozen=True)
class Late:
    """Some part of a debt. A chunk that is cut or reordered meanwhile still gets its own part."""

    debt: Debt
    part: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole

    def get(self) -> torch.Tensor | None:
        return None if self.debt.value is None else self.part(self.debt.value)

    def then(self, part: Callable[[torch.Tensor], torch.Tensor]) -> "Late":
        return replace(self, part=lambda whole: part(self.part(whole)))
