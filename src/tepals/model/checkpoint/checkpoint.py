"""Reads a model's config and tensors, from the Hub or a folder, and computes the fingerprint that identifies it."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from tepals.core.errors import CheckpointError
from tepals.core.sanitize import one_line
from tepals.model.checkpoint.hub import HubRepository, Published, missing_file_error
from tepals.model.checkpoint.stored import StoredFile, StoredTensor
from tepals.model.families.introspect import as_language_model, find_layers, skeleton
from tepals.model.result_cache import remembered

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"

_UNUSED = re.compile(r"(model\.)?mtp\.")  # multi-token prediction layers, which transformers leaves out too

# Settings that cannot change a block's output. Any other difference between two configs makes two models.
_INERT_SETTING = re.compile(
    r"_.*|architectures|auto_map|(torch_)?dtype|transformers.*|use_cache|.*_token_id|task_specific_params"
    r"|id2label|label2id|initializer_range|.*dropout|.*_pdrop"
)


def _sha256(path: Path) -> str:
    """A file's SHA-256, cached on disk until the file changes."""
    with path.open("rb") as file:
        stat = path.stat()
        key = ["sha256", str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
        return remembered(key, lambda: hashlib.file_digest(file, "sha256").hexdigest())


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. Nothing is downloaded until it is needed, and then only the shards that hold it."""

    source: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | Path | None = None
    local_files_only: bool = False
    max_disk_space: int | None = None
    anchor: str = "config.json"  # a file that the repository must have; it is fetched first, to find the commit

    @cached_property
    def is_folder(self) -> bool:
        return Path(self.source).expanduser().is_dir()

    @cached_property
    def _hub(self) -> HubRepository:
        return HubRepository(
            source=self.source,
            revision=self.revision,
            token=self.token,
            cache_dir=self.cache_dir,
            local_files_only=self.local_files_only,
            anchor=self.anchor,
        )

    @cached_property
    def folder(self) -> Path:
        """The folder with the config. For a Hub model it is the snapshot, which pins later downloads to a commit."""
        if self.is_folder:
            return Path(self.source).expanduser().resolve()
        return self._hub.snapshot

    @property
    def name(self) -> str:
        """The name to announce to the swarm. It does not reveal where a volunteer keeps their files."""
        return self.repository or self.folder.name

    @property
    def repository(self) -> str | None:
        """The model's name on the Hub, if it came from there or is a snapshot folder in the Hub's cache."""
        if not self.is_folder:
            return self.source
        snapshot = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(self.folder))
        return snapshot[1].replace("--", "/") if snapshot else None

    def config(self) -> PreTrainedConfig:
        """A copy of the language model's config."""
        return copy.deepcopy(self._config)

    @cached_property
    def _config(self) -> PreTrainedConfig:
        kind = self._json("config.json").get("model_type")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise CheckpointError(
                f"{self.source} has the type {one_line(repr(kind), 60)}, which this release of transformers lacks. "
                "Tepals never runs a repository's own code"
            )
        try:
            config = as_language_model(AutoConfig.from_pretrained(self.folder, trust_remote_code=False))
        except CheckpointError as error:
            raise CheckpointError(f"{self.source} ({kind}) cannot be served: {error}") from None
        except (OSError, ValueError, TypeError, KeyError, StrictDataclassError) as error:
            raise CheckpointError(f"The config of {self.source} is not valid: {one_line(str(error))}") from None
        config.name_or_path = self.source
        return config

    @cached_property
    def fingerprint(self) -> str:
        """Hashes the weight files and the settings that affect a block's output.

        It reads the files as they are stored, so that it is the same under every release of every library.
        """
        settings = {key: value for key, value in self._json("config.json").items() if not _INERT_SETTING.fullmatch(key)}
        digests = sorted(self._digest(shard) for shard in self._shards(lambda _: True))
        return hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()[:32]

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        """Loads the tensors whose names are `wanted`, opening only the shards that hold them."""
        tensors: dict[str, torch.Tensor] = {}
        for shard in self._shards(wanted):
            with self.reading(shard), self._shard(shard) as path, safe_open(path, framework="pt") as stored:
                for name in filter(wanted, stored.keys()):
                    # A view would keep its whole file mapped: in our memory, and on the disk even when evicted.
                    tensors[name] = stored.get_tensor(name).clone()
        return tensors

    def unread_tensors(self, wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
        """Opens the `wanted` tensors, without reading them."""
        tensors: dict[str, StoredTensor] = {}
        for shard in self._shards(wanted):
            with self.reading(shard), self._shard(shard) as path, safe_open(path, framework="pt"):
                tensors |= {name: each for name, each in StoredFile(path).tensors().items() if wanted(name)}
        return tensors

    def of_blocks(self, keeps: Callable[[int | None], bool]) -> Callable[[str], bool]:
        """Turns a filter of block numbers into one of tensor names. `keeps` gets None for a tensor outside blocks."""
        return lambda name: (
            not _UNUSED.match(name) and keeps(int(found[1]) if (found := self._in_block.match(name)) else None)
        )

    @cached_property
    def _in_block(self) -> re.Pattern[str]:
        """Captures the block number in a tensor's name. It skips vision and audio towers, which the client holds."""
        layers = find_layers(skeleton(self._config)).rpartition(".")[2]
        return re.compile(rf"(?!.*(?:vision|visual|audio|image)\w*\.)(?:.*?\.)?{layers}\.(\d+)\.")

    def fetch(self, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Downloads into `folder` the shards that hold the `wanted` tensors."""
        for shard in self._shards(wanted):
            with self.reading(shard), self._shard(shard):
                pass

    def optional_file(self, name: str) -> Path | None:
        if not self.is_folder and not (self.folder / name).exists():
            self._hub.download_if_present(name)
        return self.folder / name if (self.folder / name).is_file() else None

    def file(self, name: str) -> Path:
        if not self.is_folder:
            return self._hub.download(name)
        if not (self.folder / name).is_file():
            raise missing_file_error(self.source, name)
        return self.folder / name

    def _json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        with self.reading(name):
            if not isinstance(content := json.loads(path.read_text(encoding="utf-8")), dict):
                raise ValueError("it does not hold a JSON object")
        return content

    def _shards(self, wanted: Callable[[str], bool]) -> list[str]:
        if (self.folder / _WEIGHTS).is_file() or self.optional_file(_INDEX) is None:
            return [_WEIGHTS]
        places = self._json(_INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(re.fullmatch(r"[\w.-]+", str(shard)) for shard in places.values()):
            raise CheckpointError(f"{_INDEX} of {self.source} does not map tensors to files beside it")
        return sorted({str(shard) for name, shard in places.items() if wanted(name)})

    @contextmanager
    def _shard(self, name: str) -> Iterator[Path]:
        """Yields a weight file, downloaded if need be, checked against the Hub's hash, and safe from eviction."""
        if (published := self._published(name)) is None:
            yield self.file(name)
            return
        path = self.folder / name
        blob = self.folder.parents[1] / "blobs" / published.sha256
        from tepals.model.checkpoint.disk_cache import DiskCache

        disk_cache = DiskCache(self.folder.parents[2], self.max_disk_space)
        with disk_cache.holding(path, blob, published.size, partial(self._hub.resume_download, name, published)):
            if _sha256(self.file(name)) != published.sha256:
                raise CheckpointError(f"{path.resolve()} does not match the Hub's hash. Delete it, and try again")
            yield path

    def _digest(self, shard: str) -> str:
        with self.reading(shard):
            return published.sha256 if (published := self._published(shard)) else _sha256(self.file(shard))

    def _published(self, shard: str) -> Published | None:
        return None if self.is_folder else self._hub.published(shard)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turns a failure to read or parse the file `name` into a `CheckpointError`."""
        try:
            yield
        except CheckpointError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {name} of {self.source}: {one_line(str(error))}") from None
