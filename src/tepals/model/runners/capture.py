"""Captures CUDA graphs, and keeps a bounded number of them."""

import logging
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from tepals.core.blocks import Blocks
from tepals.model.faults import is_out_of_memory

logger = logging.getLogger(__name__)

Compute = Callable[[], torch.Tensor]
Capture = Callable[[Compute], Compute]
Graph = TypeVar("Graph")

MAX_PART_GRAPHS = 32  # for parts of the span, which clients choose freely. Those for all of it are few


def cuda_capture(device: torch.device) -> Capture:
    """Returns a function that captures graphs. They share one memory pool and one stream, as one runs at a time.

    So a replay's output holds only until the next replay of any of them.
    """
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(compute: Compute) -> Compute:
        with torch.cuda.device(device):
            graph = torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                compute()  # kernels are compiled, and workspaces allocated, at first use, which a capture forbids
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                output = compute()

        def replay() -> torch.Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return output

        return replay

    return capture


class Graphs(Generic[Graph]):
    """A runner's graphs, each made when it is first wanted. After one fails, no more are used."""

    def __init__(self, span_blocks: int) -> None:
        self.by_shape: dict[tuple[Hashable, Blocks], Graph] = {}
        self.have_failed = False
        self._span_blocks = span_blocks

    def get(self, shape: Hashable, blocks: Blocks, make: Callable[[], Graph | None]) -> Graph | None:
        """None means that this pass is to run uncaptured. `make` may say so too."""
        if (shape, blocks) not in self.by_shape and self._has_room_for(blocks):
            try:
                if (graph := make()) is not None:
                    self.by_shape[shape, blocks] = graph
            except RuntimeError as error:
                if not is_out_of_memory(error):  # a later pass may find more room
                    logger.warning("Steps will run uncaptured, as a graph cannot be used: %s", error)
                    self.have_failed = True
        return self.by_shape.get((shape, blocks))

    def _has_room_for(self, blocks: Blocks) -> bool:
        parts = sum(len(each) < self._span_blocks for _, each in self.by_shape)
        return len(blocks) == self._span_blocks or parts < MAX_PART_GRAPHS
