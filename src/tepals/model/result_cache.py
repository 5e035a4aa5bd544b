"""A disk cache of results that are slow to compute, such as file hashes and kernel timings. It is safe to delete."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "TEPALS_CACHE"
_FORMAT = 1
_LOCK_SECONDS = 600


def cache_folder() -> Path:
    if not (folder := os.environ.get(CACHE_VARIABLE)):
        import platformdirs

        folder = platformdirs.user_cache_dir("tepals")
    return Path(folder) / f"memo-v{_FORMAT}"


def remembered(key: list[object], compute: Callable[[], str], *, anew: bool = False) -> str:
    """Returns the result cached under `key`, or computes and caches it. With `anew` it always computes.

    Of several processes that ask at once, one computes and the rest wait.
    """
    folder = cache_folder()
    path = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
            if not anew and isinstance(stored := json.loads(path.read_bytes())["answer"], str):
                return stored
        except (OSError, ValueError, KeyError, TypeError) as error:
            logger.debug("No stored answer in %s: %s", path, error)
        answer = compute()
        try:
            path.write_text(json.dumps({"question": key, "answer": answer}))
        except OSError as error:
            logger.debug("Cannot store an answer in %s: %s", path, error)
        return answer
