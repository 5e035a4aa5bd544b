"""Imports optional dependencies."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tepals.core.errors import InvalidRequestError
from tepals.core.sanitize import one_line


def import_extra(module: str, extra: str) -> Any:
    """Imports a module, or raises with the command that installs its `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InvalidRequestError(
            f"This needs {module} ({one_line(str(error), 100)}). In Tepals' folder, run: pip install '.[{extra}]'"
        ) from None


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Within this context the module seems not to be installed, so a library that would use it goes without."""
    loaded = sys.modules.get(module)
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]
        if loaded is not None:
            sys.modules[module] = loaded
