"""The autotuner: checks each matrix kernel against torch's own, races those that pass, and installs the winner."""

import ctypes
import gc
import itertools
import logging
import math
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tepals.model.faults import is_device_error, is_out_of_memory
from tepals.model.linear.deferred import DeferredLinear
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
_LINEAR_CLASSES = ("Linear", "Conv1D", "FalconLinear", "DeferredLinear")
# These win a close race: noise should not displace the plain kernel, and only the native one has a backward that
# needs no unpacking.
_DISCOUNTS = {Kernel: 0.95, Native: 0.75}
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # two roundings, in 16 bits


class _Matrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


def tune(
    module: nn.Module, model: str, workload: dict[int, float], rivals: Sequence[type[Kernel]] = KERNELS
) -> Counter[str]:
    """Moves the linear layers inside `module` to the fastest of `rivals`. Returns how many run on each."""
    if not (places := list(linear_places(module))):
        return Counter()
    first = matrix_of(getattr(*places[0])).weight
    # The entrants are part of the question, so a kernel that has become available is raced.
    entrants = {kernel.name: kernel for kernel in rivals if kernel.is_available(first.device)}
    race = "race", model, list(first.shape), str(first.dtype), list(entrants), list(workload.items())
    question = [*race, *machine(first.device)]
    del first
    winner = entrants.get(remembered(question, lambda: _race(entrants, _sample(places), workload)))
    ranked = list(filter(None, [winner, *entrants.values()]))

    def choose(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
        """Every matrix is checked, since one may hold values that the sample did not."""
        checked = (_checked(candidate, _Matrix(weight, bias)) for candidate in ranked)
        if (kernel := next(filter(None, checked), None)) is None and Kernel not in rivals:
            logger.warning("A matrix of %s stays in %s, as no quantised kernel takes it", [*weight.shape], weight.dtype)
        return kernel or Kernel(weight, bias)

    return install(module, choose)


def install(module: nn.Module, make: Callable[[torch.Tensor, torch.Tensor | None], Kernel]) -> Counter[str]:
    """Moves each linear layer inside `module` to the kernel that `make` builds from its weight and bias."""
    used = Counter[str]()
    for parent, name in list(linear_places(module)):
        matrix = matrix_of(getattr(parent, name))
        if type(kernel := make(*matrix)) is not Kernel:
            layer = KernelLinear(kernel, *matrix.weight.shape)
            parent.add_module(name, layer)
            if name in vars(parent):  # tensor_parallel's wrapper keeps a second reference
                vars(parent)[name] = layer
        used[kernel.name] += 1
        _trim_heap()  # each new layer lands in the space that packing freed, which the next matrix then cannot reuse
    return used


def release_memory() -> None:
    """Hands what loading freed back to the system. glibc would keep it."""
    gc.collect()
    _trim_heap()


def _trim_heap() -> None:
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def linear_places(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The parent and name of each plain linear layer, except routers: they are small, and rounding picks experts."""
    for parent in module.modules():
        for name, child in parent.named_children():
            if type(child).__name__ in _LINEAR_CLASSES and name not in ("gate", "router"):
                yield parent, name


def matrix_of(layer: nn.Linear | Conv1D | DeferredLinear) -> _Matrix:
    if isinstance(layer, DeferredLinear):  # only our own kernels meet one, and they read it by rows
        return _Matrix(cast(torch.Tensor, layer.table()), layer.bias)
    weight = layer.weight.detach()
    return _Matrix(weight.t() if isinstance(layer, Conv1D) else weight, layer.bias)


def _sample(places: Sequence[tuple[nn.Module, str]]) -> list[_Matrix]:
    """Matrices to race on. If there are too few to overflow the CPU's cache, copies of them make up the rest."""
    sample: list[_Matrix] = []
    for nth, place in enumerate(itertools.islice(itertools.cycle(places), _SAMPLE_MATRICES)):
        if sum(matrix.weight.numel() for matrix in sample) < _SAMPLE_WEIGHTS:
            weight, bias = matrix_of(getattr(*place))
            outputs = _MATRIX_WEIGHTS // weight.shape[1]
            weight = weight[:outputs] if nth < len(places) else weight[:outputs].clone()
            sample.append(_Matrix(weight, None if bias is None else bias[:outputs]))
    return sample


def _states(rows: int, weight: torch.Tensor) -> torch.Tensor:
    return torch.randn(rows, weight.shape[1], generator=torch.Generator().manual_seed(rows)).to(weight)


def _checked(candidate: type[Kernel], matrix: _Matrix) -> Kernel | None:
    """The matrix on this kernel, if that runs and gives torch's results."""
    if candidate is Kernel:
        return Kernel(*matrix)
    try:
        kernel = candidate(*matrix)
        for rows in (1, 3):
            states = _states(rows, matrix.weight)
            expected = Kernel(*matrix)(states).float()
            # A large bias would hide an error in the product.
            product = expected if matrix.bias is None else expected - matrix.bias
            allowed = max(candidate.tolerance, _TOLERANCE[states.dtype]) * product.norm()
            if not (kernel(states) - expected).norm() <= allowed:
                return None
    except (RuntimeError, AttributeError, OverflowError) as error:  # this build or processor lacks it
        if is_out_of_memory(error) or is_device_error(error):
            raise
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
