"""Where a session stands, as its caller sees it: its length, its rows and their padding."""

import torch

from tepals.client.session.replay_log import compose
from tepals.core.errors import InvalidRequestError
from tepals.model.states.inputs import Inputs

Order = tuple[int, ...] | None  # row i becomes a copy of row order[i]. None leaves the rows as they are


class Cursor:
    """A session moves its cursor only once a step has succeeded. So a step that raises can simply be tried again."""

    def __init__(self) -> None:
        self.position = 0
        self.prefix = 0  # positions of a tuned prompt, which the servers hold before position 0
        self.order: Order = None  # a reordering that the servers have yet to hear of
        self._rows = 0
        self._mask: torch.Tensor | None = None  # None until there is padding

    @property
    def server_position(self) -> int:
        """The position of the next step, as the servers count."""
        return self.position and self.prefix + self.position

    @property
    def rows(self) -> int:
        return self.rows_after(self.order)

    @property
    def has_padding(self) -> bool:
        return self._mask is not None

    @property
    def is_plain(self) -> bool:
        """Whether the session is one row that has begun, with no padding, tuned prompt or reordering to come."""
        return self._rows == 1 and self.position > 0 and not (self.has_padding or self.order or self.prefix)

    def rows_after(self, order: Order) -> int:
        return self._rows if order is None else len(order)

    def attention_mask(self) -> torch.Tensor:
        """[rows, position]: False where the session holds padding."""
        if self._mask is None:
            return torch.ones(self.rows, self.position, dtype=torch.bool)
        return self._mask[slice(None) if self.order is None else list(self.order), : self.position]

    def reordered(self, rows: torch.Tensor) -> Order:
        """What `order` would be if, after it, row i became a copy of row `rows[i]`."""
        if self.position == 0 or not rows.numel():  # Petals' programs pass an empty tensor for none
            return self.order
        is_integers = rows.ndim == 1 and rows.dtype in (torch.int32, torch.int64)
        if not is_integers or not all(0 <= row < self.rows for row in rows):
            raise InvalidRequestError(f"hypo_ids must list rows from 0 to {self.rows - 1}, not {rows.tolist()}")
        return compose(self.order, rows.tolist())

    def advance(self, inputs: Inputs, order: Order, prefix: int) -> None:
        """Moves past a step. `prefix` counts only for a session's first."""
        prefix = 0 if self.position else prefix
        if self.has_padding or inputs.mask is not None:
            self.order = order
            earlier = [self.attention_mask()] if self.position else []
            self._mask = torch.cat([*earlier, inputs.attended()[:, prefix:]], 1)
        self.prefix += prefix
        self.position += inputs.length - prefix
        self.order = None
        self._rows = inputs.rows

    def rewind(self, position: int) -> None:
        self.position = position
        if position == 0:
            self.prefix = 0
            self.order = self._mask = None
