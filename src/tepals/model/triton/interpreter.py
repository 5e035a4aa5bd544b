"""Mends Triton's interpreter, in which the kernels are tested on a CPU. It is our only use of private API there."""

from dataclasses import replace
from typing import Any

from triton.runtime import interpreter


def mend_interpreter() -> None:
    def patch_tensors(tensor: Any, scope: Any) -> None:
        stock(tensor, scope)
        # Under numpy 2.4 and later, Triton 3.6 cannot take a loop's bound from a tensor.
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    stock, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensors
    # It would spend a third of its time on checks of integer overflow, whose results it uses only when debugging.
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
