"""Captures CUDA graphs, and keeps a bounded number of them."""

import logging
from collections.abc import Callable, Hashable
from functools import cache
from typing import Generic, TypeVar

import torch

from tepals.core.blocks import Blocks

logger = logging.getLogger(__name__)

Compute = Callable[[], torch.Tensor]
Capture = Callable[[Compute], Compute]
Graph = TypeVar("Graph")

MAX_PART_GRAPHS = 32  # for parts of the span, which clients choose freely. Those for all of it are few


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, since cuBLAS keeps a workspace for each stream that it has ever used."""
    return torch.cuda.Stream(device)


def cuda_capture(device: torch.device) -> Capture:
    """Returns a function that captures graphs. They share one memory pool, as one runs at a time.

    So a replay's output holds only until the next replay of any of them.
    """
    memory, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def capture(compute: Compute) -> Compute:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):  # `graph` would not restore it after a failure
            try:
                compute()  # kernels are compiled, and workspaces allocated, at first use, which a capture forbids
            finally:
                stream.synchronize()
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
        if (shape, blocks) not in self.by_shape and not self.have_failed and self._has_room_for(blocks):
            try:
                if (graph := make()) is not None:
                    self.by_shape[shape, blocks] = graph
            except RuntimeError as error:
                logger.warning("Steps will run uncaptured, as a graph cannot be used: %s", str(error))
                self.have_failed = True
                self.by_shape.clear()  # torch frees the workspace that they share along with the one that failed
        return self.by_shape.get((shape, blocks))

    def _has_room_for(self, blocks: Blocks) -> bool:
        parts = sum(len(each) < self._span_blocks for _, each in self.by_shape)
        return len(blocks) == self._span_blocks or parts < MAX_PART_GRAPHS
