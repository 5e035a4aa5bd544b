"""Batches the LM head across the gateway's threads, as servers batch their blocks."""

import queue
import threading
from concurrent.futures import Future

import torch
from torch import nn

_MAX_ROWS = 64


class BatchedHead(nn.Module):
    """Runs all waiting threads' rows in one matrix product, since reading the weights is most of the cost."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self._waiting = queue.SimpleQueue[tuple[torch.Tensor, Future[torch.Tensor]]]()

    def start(self) -> None:
        threading.Thread(target=self._work, args=[torch.get_num_threads()], name="tepals-head", daemon=True).start()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = Future[torch.Tensor]()
        self._waiting.put((hidden.flatten(0, -2), logits))
        return logits.result().view(*hidden.shape[:-1], -1)

    @torch.no_grad()
    def _work(self, threads: int) -> None:
        torch.get_num_threads()  # torch initialises its thread count lazily, which would undo the next line
        torch.set_num_threads(threads)
        while True:
            batch = [self._waiting.get()]
            while not self._waiting.empty() and sum(len(rows) for rows, _ in batch) < _MAX_ROWS:
                batch.append(self._waiting.get())
            inputs, results = zip(*batch, strict=True)
            try:
                outputs = self.head(torch.cat(inputs)).split([len(rows) for rows in inputs])
            except Exception as error:
                for result in results:
                    result.set_exception(error)
            else:
                for result, logits in zip(results, outputs, strict=True):
                    result.set_result(logits)
