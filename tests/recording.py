"""Records what a pass gives a GPU to do, and replays it as a CUDA graph would: the same calls, on the same memory."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []  # (name, the tensors that it touches, a function that does it again)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        assert _WAITS.isdisjoint(func.tags), f"{func} makes the host wait"
        result = func(*args, **kwargs)
        if not func.is_view and func.overloadpacket.__name__ not in _ALLOCATIONS:
            self.note(str(func), (args, result), lambda: result.copy_(func(*args, **kwargs)))
        return result

    def note(self, name, arguments, again):
        self.launches.append((name, [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)], again))


def _read_by_the_host(*_, **__):
    raise AssertionError("the host reads a tensor, and so waits")


@contextmanager
def recording():
    """Yields the list of launches. It raises at anything that would make the host wait for a GPU."""
    recorder, run = _Recorder(), InterpretedFunction.run

    def launch(kernel, *args, **options):
        recorder.note(kernel.__name__, args, lambda: run(kernel, *args, **options))
        with _disable_current_modes():
            run(kernel, *args, **options)

    reads = dict.fromkeys(["tolist", "cpu", "numpy"], _read_by_the_host)
    with patch.object(InterpretedFunction, "run", launch), patch.multiple(torch.Tensor, **reads), recorder:
        yield recorder.launches


def capture(compute):
    """Stands in for `cuda_capture`. No Python of `compute` runs in a replay."""
    with recording() as launches:
        output = compute()

    def replay():
        for *_, again in launches:
            again()
        return output

    return replay
