"""Copies between the host and a GPU that make neither wait. They go through pinned memory, which torch recycles."""

from functools import cache

import torch


def pinned_for(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory would first wait for all that the GPU has been given."""
    is_upload = device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad
    return tensor.contiguous().pin_memory() if is_upload else tensor


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return pinned_for(tensor, device).to(device, non_blocking=device.type == "cuda")


@cache
def _download_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # from another pool than the stream that captures graphs


# Freeing pinned memory after a sticky CUDA error aborts the process, before the server can withdraw. So each download
# is held until a later one has seen that it ended well.
_recent: list["Download"] = []


class Download:
    """A tensor on its way to the host. On a GPU it has a stream of its own, so the next pass can run meanwhile."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source  # held, so that its memory is not reused before it has been read
        self._target = source
        self._events: list[torch.cuda.Event] = []  # that it has been computed, and that it has arrived

    def start(self) -> "Download":
        if self._source.is_cuda:
            computing, copying = torch.cuda.current_stream(self._source.device), _download_stream(self._source.device)
            self._events.append(computing.record_event())
            copying.wait_event(self._events[0])
            self._target = torch.empty(self._source.shape, dtype=self._source.dtype, device="cpu", pin_memory=True)
            with torch.cuda.stream(copying):
                self._target.copy_(self._source, non_blocking=True)
            self._events.append(copying.record_event())
            _recent[:] = [self, *(each for each in _recent if not each._events[1].query())]
        return self

    def wait_until_computed(self) -> None:
        for event in self._events[:1]:
            event.synchronize()

    def result(self) -> torch.Tensor:
        """It is in ordinary memory, since a session may keep it for long."""
        for event in self._events[1:]:
            event.synchronize()
        return self._target.to("cpu", copy=bool(self._events))
