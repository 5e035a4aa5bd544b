"""Forward and backward passes over whole sequences. They pause after each block, so that inference can go between."""

from collections.abc import Generator
from dataclasses import replace

import torch

from tepals.core.blocks import Blocks
from tepals.model.inputs import Inputs
from tepals.model.lora import Lora
from tepals.model.span import Span

Work = Generator[None, None, dict[str, torch.Tensor]]
_Graph = tuple[torch.Tensor, dict[str, torch.Tensor]]  # a block's output, and the leaves that it came from


def forward(span: Span, inputs: Inputs, lora: Lora | None, blocks: Blocks) -> Work:
    hidden = inputs.hidden
    for block in blocks.split(len(blocks)):
        yield
        with torch.no_grad():
            hidden = span.run_uncached(inputs.for_part(block, blocks, hidden), lora, block)
    return {"hidden": hidden.to("cpu", inputs.hidden.dtype)}


def backward(
    span: Span, inputs: Inputs, gradient: torch.Tensor, lora: Lora | None, blocks: Blocks, *, learns: bool, graphs: int
) -> Work:
    """The gradients of the inputs, and of the adapter if it `learns`.

    There is room for the activations of `graphs` blocks. Each of the others is computed twice.
    """

    def record(block: Blocks, hidden: torch.Tensor) -> _Graph:
        own, part = inputs.for_part(block, blocks, hidden), lora and lora.within(block)
        given = {"hidden": own.hidden, "prompts": own.prompts, "adapter": part.weights if part and learns else None}
        leaves = {name: _leaf(tensor) for name, tensor in given.items() if tensor is not None}
        own = replace(own, hidden=leaves["hidden"], prompts=leaves.get("prompts"))
        with torch.enable_grad():
            output = span.run_uncached(own, part and replace(part, weights=leaves.get("adapter", part.weights)), block)
        return output, leaves

    hidden, trail = inputs.hidden, list[tuple[Blocks, torch.Tensor | _Graph]]()
    for block in blocks.split(len(blocks)):
        yield
        if blocks.end - block.start <= graphs:
            trail.append((block, graph := record(block, hidden)))
            hidden = graph[0]
        else:
            trail.append((block, hidden))
            with torch.no_grad():
                hidden = span.run_uncached(inputs.for_part(block, blocks, hidden), lora, block)

    found = dict[str, list[torch.Tensor]]()
    while trail:
        yield
        block, kept = trail.pop()
        output, leaves = record(block, kept) if isinstance(kept, torch.Tensor) else kept
        results = torch.autograd.grad(output, list(leaves.values()), gradient.to(output), materialize_grads=True)
        gradient = results[0]
        for name, result in zip(list(leaves)[1:], results[1:], strict=True):
            found.setdefault(name, []).insert(0, result.cpu())
    return {"hidden": gradient.to("cpu", inputs.hidden.dtype)} | {name: torch.cat(each) for name, each in found.items()}


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_()
