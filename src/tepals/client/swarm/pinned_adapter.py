"""The LoRA adapter that servers are asked to run: one that they host, or one that the client lends them."""

from dataclasses import dataclass, field
from functools import partial

import torch

from tepals.client.swarm.off_loop import off_loop
from tepals.core.blocks import Blocks
from tepals.core.limits import IDLE_ADAPTERS_PER_PEER
from tepals.core.messages import Lend
from tepals.model.lora.lora import Lora
from tepals.model.states.codec import encode
from tepals.net.dialer import ServerLink


@dataclass(frozen=True, eq=False)
class PinnedAdapter:
    """The adapter that a session began with, if any, frozen so that a replay gives the same results."""

    name: str = ""  # of a hosted adapter
    digest: str = ""  # of a hosted adapter
    lora: Lora | None = None  # the client's own weights
    _parts: dict[Blocks, Lora | None] = field(default_factory=dict, init=False)

    def is_same(self, other: "PinnedAdapter") -> bool:
        if self.lora is None or other.lora is None:
            return self.digest == other.digest and self.lora is other.lora
        return self.lora.layers == other.lora.layers and torch.equal(self.lora.weights, other.lora.weights)

    async def offer(self, link: ServerLink, key: bytes, blocks: Blocks) -> str:
        """Returns the digest that the request `key` should name. First lends the weights, if the server lacks them.

        The caller must send that request at once, before the server has a reason to drop the weights.
        """
        if self.lora is not None and blocks not in self._parts:
            self._parts[blocks] = await off_loop(partial(_hashed_part, self.lora, blocks))
        if (part := self._parts.get(blocks)) is None:
            return self.digest
        if part.digest not in link.lent:
            weights = await off_loop(partial(encode, part.weights))
            if part.digest not in link.lent:  # another request may have lent them meanwhile
                link.send(Lend(key, part.layers), {"weights": weights})
                link.lent[:] = [*link.lent, part.digest][-IDLE_ADAPTERS_PER_PEER:]
        return part.digest


def _hashed_part(lora: Lora, blocks: Blocks) -> Lora | None:
    if (part := lora.within(blocks)) is not None:
        part.check_fits_a_frame()
        _ = part.digest  # which it then remembers
    return part
