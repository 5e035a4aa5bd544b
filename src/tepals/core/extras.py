"""Imports the libraries that only some users need."""

import logging
from importlib import import_module
from typing import Any

from tepals.core.errors import InvalidRequestError
from tepals.core.text import one_line


def import_extra(module: str, extra: str) -> Any:
    # peft loads bitsandbytes too, which on some CPUs warns that it lacks a kernel that nothing here uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        return import_module(module)
    except ImportError as error:
        raise InvalidRequestError(
            f"This needs {module} ({one_line(str(error), 100)}). In Tepals' folder, run: pip install '.[{extra}]'"
        ) from None
