"""Joins remote blocks to torch's autograd."""

from typing import Any, NoReturn

import torch
from torch.autograd.function import once_differentiable

from tepals.client.swarm.manager import RemoteSequenceManager
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.training.microbatches import Gradients, MicroBatcher, micro_batches
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.model.states.inputs import Inputs, is_finite


class RemoteCall:
    """The forward and backward of one batch through some remote blocks."""

    def __init__(
        self, manager: RemoteSequenceManager, blocks: Blocks, inputs: Inputs, adapter: PinnedAdapter, dropout: float
    ) -> None:
        self._manager = manager
        self._blocks = blocks
        self._inputs = inputs
        self._adapter = adapter
        self._dropout = dropout
        seed = int(torch.randint(1 << 40, ())) if dropout else 0  # as local dropout does, it follows torch's seed
        self._batches = micro_batches(inputs, manager.settings().micro_batch_tokens, seed)

    def forward(self) -> torch.Tensor:
        return torch.cat(self._manager.connection().run(self._batcher().forward(self._batches)))

    def backward(self, gradient: torch.Tensor) -> Gradients:
        inputs, lora = self._inputs, self._adapter.lora
        given = inputs.hidden, inputs.prompts, lora and lora.weights
        # A gradient scaler overflows on purpose, and learns of it from the gradients.
        start = 0.0 if is_finite(gradient) else torch.nan
        sums = Gradients(*(None if each is None else torch.full_like(each, start) for each in given))  # type: ignore[arg-type]
        if start == 0:
            self._manager.connection().run(self._batcher().backward(self._batches, gradient.to(inputs.hidden), sums))
        return sums

    def _batcher(self) -> MicroBatcher:
        servers = self._manager.connection().servers
        return MicroBatcher(servers, self._manager.settings(), self._blocks, self._adapter, self._dropout)


class Remote(torch.autograd.Function):
    """A `RemoteCall`, as a node in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, call: RemoteCall, *leaves: torch.Tensor | None) -> torch.Tensor:
        """The leaves are the hidden states, the prompts and the adapter's weights."""
        ctx.call, ctx.devices = call, [leaf is not None and leaf.device for leaf in leaves]
        return call.forward().to(ctx.devices[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        results = zip(ctx.call.backward(gradient), ctx.devices, strict=True)
        return None, *(None if result is None else result.to(device) for result, device in results)


class NoBackward(torch.autograd.Function):
    """Makes a backward through a session's step raise, where it would otherwise stop in silence."""

    @staticmethod
    def forward(ctx: Any, outputs: torch.Tensor, *leaves: torch.Tensor | None) -> torch.Tensor:
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise InvalidRequestError("A session's steps give no gradients. Train outside it, and without use_cache=True")
