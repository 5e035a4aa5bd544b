"""Checks each kernel against the reference, races those that pass on this machine, and installs the winner."""

import ctypes
import gc
import itertools
import logging
import math
import platform
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tepals.model.linear.kernels import KERNELS, Kernel, KernelLinear, Native
from tepals.model.result_cache import remembered

logger = logging.getLogger(__name__)

# How much each row count weighs in a race. One layout must serve them all, as the weights are kept only once.
BLOCK_WORKLOAD = {1: 0.6, 8: 0.2, 64: 0.2}
HEAD_WORKLOAD = {1: 0.8, 8: 0.2}

_SAMPLE_WEIGHTS = 24 << 20  # more than a CPU's cache holds, as a span is
_MATRIX_WEIGHTS = 4 << 20
_SAMPLE_MATRICES = 32
_ROUNDS = 3
# These win a close race. Noise should not displace the plain kernel, and the native one saves what a race of matrices
# does not show: all the Python between them.
_DISCOUNTS = {Kernel: 0.95, Native: 0.75}
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # two roundings, in 16 bits


class _Matrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


def tune(
    module: nn.Module, model: str, workload: dict[int, float], rivals: Sequence[type[Kernel]] = KERNELS
) -> Counter[str]:
    """Moves the linear layers inside `module` to the fastest of `rivals`. Returns how many run on each."""
    entrants = {kernel.name: kernel for kernel in rivals}
    if not (places := list(linear_places(module))):
        return Counter()
    first = _matrix(getattr(*places[0])).weight
    question = [
        *("kernel", model, list(first.shape), str(first.dtype), list(entrants), list(workload.items())),
        *machine(first.device),
    ]
    del first
    winner = entrants.get(remembered(question, lambda: _race(entrants, _sample(places), workload)), rivals[0])
    used = Counter[str]()
    for parent, name in places:
        matrix = _matrix(getattr(parent, name))
        # Every matrix is checked, since one may hold values that the sample did not.
        kernel = next(filter(None, (_checked(each, matrix) for each in [winner, *rivals])), None) or Kernel(*matrix)
        if type(kernel) is not Kernel:
            layer = KernelLinear(kernel, *matrix.weight.shape)
            parent.add_module(name, layer)
            if name in vars(parent):  # tensor_parallel's wrapper keeps a second reference
                vars(parent)[name] = layer
        used[kernel.name] += 1
    return used


def release_memory() -> None:
    """Hands what loading freed back to the system. glibc would keep it."""
    gc.collect()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def linear_places(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Where the plain matrices are. A router stays as it is, since it is small and its rounding picks experts."""
    for parent in module.modules():
        for name, child in parent.named_children():
            if type(child).__name__ in ("Linear", "Conv1D", "FalconLinear") and name not in ("gate", "router"):
                yield parent, name


def _matrix(layer: nn.Linear | Conv1D) -> _Matrix:
    weight = layer.weight.detach()
    return _Matrix(weight.t() if isinstance(layer, Conv1D) else weight, layer.bias)


def _sample(places: Sequence[tuple[nn.Module, str]]) -> list[_Matrix]:
    """If there are too few matrices to overflow the CPU's cache, copies of them make up the rest."""
    sample: list[_Matrix] = []
    for nth, place in enumerate(itertools.islice(itertools.cycle(places), _SAMPLE_MATRICES)):
        if sum(matrix.weight.numel() for matrix in sample) < _SAMPLE_WEIGHTS:
            weight, bias = _matrix(getattr(*place))
            outputs = _MATRIX_WEIGHTS // weight.shape[1]
            weight = weight[:outputs] if nth < len(places) else weight[:outputs].clone()
            sample.append(_Matrix(weight, None if bias is None else bias[:outputs]))
    return sample


def _states(rows: int, weight: torch.Tensor) -> torch.Tensor:
    return torch.randn(rows, weight.shape[1], generator=torch.Generator().manual_seed(rows)).to(weight)


def _checked(candidate: type[Kernel], matrix: _Matrix) -> Kernel | None:
    if candidate is Kernel:
        return Kernel(*matrix)
    if candidate.cpu_only and matrix.weight.device.type != "cpu":
        return None
    try:
        kernel = candidate(*matrix)
        for rows in (1, 3):
            states = _states(rows, matrix.weight)
            expected = Kernel(*matrix)(states).float()
            # A large bias would hide an error in the product.
            product = expected if matrix.bias is None else expected - matrix.bias
            if (
                not (kernel(states) - expected).norm()
                <= max(candidate.tolerance, _TOLERANCE[states.dtype]) * product.norm()
            ):
                return None
    except (RuntimeError, AttributeError, OverflowError) as error:  # this build or processor lacks it
        logger.debug("The %s kernel cannot run: %s", candidate.name, error)
        return None
    return kernel


def _race(entrants: dict[str, type[Kernel]], sample: Sequence[_Matrix], workload: dict[int, float]) -> str:
    scores = {}
    for name, candidate in entrants.items():
        kernels = [kernel for matrix in sample if (kernel := _checked(candidate, matrix))]
        if len(kernels) == len(sample):
            seconds = {rows: _seconds(kernels, sample, rows) for rows in workload}
            logger.debug("The %s kernel takes, by rows: %s", name, seconds)
            scores[name] = math.prod(seconds[rows] ** share for rows, share in workload.items())
        del kernels
    return min(scores, key=lambda name: scores[name] * _DISCOUNTS.get(entrants[name], 1), default="")


def _seconds(kernels: Sequence[Kernel], sample: Sequence[_Matrix], rows: int) -> float:
    inputs, best = [_states(rows, matrix.weight) for matrix in sample], math.inf
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        results = [kernel(states) for kernel, states in zip(kernels, inputs, strict=True)]
        results[-1].cpu()  # waits for an accelerator
        best = min(best, time.perf_counter() - began)
    return best


def machine(device: torch.device) -> list[object]:
    """Everything about this machine that a remembered timing depends on."""
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return [platform.node(), platform.machine(), device.type, processor, torch.get_num_threads(), torch.__version__]
