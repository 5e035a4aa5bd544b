"""Imports optional dependencies."""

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
