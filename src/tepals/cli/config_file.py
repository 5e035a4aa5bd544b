"""`-c config.yml`: any flag, as a YAML mapping."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from tepals.core.errors import InvalidRequestError
from tepals.core.sanitize import one_line

_PETALS_NAMES = {"converted_model_name_or_path": "model"}
_UNSET = ("", "~", "null")


def write_settings(path: Path, settings: Mapping[str, object]) -> None:
    """Writes a config file atomically: a reader sees the old file or the new one."""
    # Not `tempfile`, whose files only their owner can read.
    temporary = path.parent / f".{path.name}.tmp"
    try:
        temporary.write_text(yaml.safe_dump(dict(settings)))
        temporary.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise InvalidRequestError(f"Cannot write {path}: {error.strerror}") from None


def read_settings(path: Path) -> dict[str, list[str]]:
    """Reads each flag's values. They stay strings, since YAML would read the span 0:10 as a base-60 number."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not valid YAML: {one_line(str(error), 300)}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InvalidRequestError(f"{path} must hold lines like `num_blocks: 4`, with a space after the colon")
    settings: dict[str, list[str]] = {}
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in [key, *items]):
            raise InvalidRequestError(f"{where}: a setting takes a value or a list of values, with no nesting")
        name = key.value.strip().lstrip("-").replace("-", "_").lower()
        name = _PETALS_NAMES.get(name, name)
        if name in settings:
            raise InvalidRequestError(f"{where}: {name} is set twice. Keep one")
        settings[name] = [item.value.strip() for item in items if item.value.strip().lower() not in _UNSET]
    return settings
