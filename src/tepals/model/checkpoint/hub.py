"""Talks to the Hugging Face Hub: downloads, the hashes that it publishes, and its errors in plain words."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tepals.core.errors import CheckpointError
from tepals.core.sanitize import one_line
from tepals.model.result_cache import remembered


class Published(NamedTuple):
    """What the Hub says of a large file."""

    sha256: str
    size: int


def missing_file_error(source: str, name: str) -> CheckpointError:
    hint = ". Only safetensors weights can be used" if name.endswith("tensors") else ""
    return CheckpointError(f"{source} has no {name}{hint}")


@dataclass(frozen=True, kw_only=True)
class HubRepository:
    """One commit of a repository on the Hub. Downloading the file `anchor` resolves `revision` to that commit."""

    source: str
    revision: str | None
    token: str | bool | None = field(repr=False)
    cache_dir: str | Path | None
    local_files_only: bool
    anchor: str

    @cached_property
    def snapshot(self) -> Path:
        """The commit's folder in the Hub's cache."""
        return self._download(self.anchor, self.revision).parent

    @property
    def commit(self) -> str:
        return self.snapshot.name

    def download(self, name: str) -> Path:
        return self._download(name, self.commit)

    def download_if_present(self, name: str) -> None:
        """Fetches an optional file, unless the cache holds it or records that the commit has no such file."""
        if try_to_load_from_cache(self.source, name, cache_dir=self.cache_dir, revision=self.commit) is None:
            with suppress(CheckpointError):
                self.download(name)

    def published(self, name: str) -> Published | None:
        """None if the Hub cannot be asked, or if the file is so small that it has only git's hash."""

        def ask() -> str:
            with self._translating_errors(name):
                metadata = get_hf_file_metadata(self._url(name), token=self.token)
            return f"{metadata.etag} {metadata.size}"

        if not self.local_files_only:
            with suppress(CheckpointError):
                answer = remembered(["published", self.source, self.commit, name], ask)
                if found := re.fullmatch(r"([0-9a-f]{64}) (\d+)", answer):
                    return Published(found[1], int(found[2]))
        return None

    def resume_download(self, name: str, published: Published, part: Path) -> None:
        """Appends the rest of a file to `part`, which may be absent, and verifies the whole.

        `hf_hub_download` would start from zero after a restart, and leave the old part behind.
        """
        with part.open("a+b") as file:
            with self._translating_errors(name):
                if file.tell() < published.size:
                    http_get(
                        self._url(name),
                        file,
                        resume_size=file.tell(),
                        headers=build_hf_headers(token=self.token),
                        expected_size=published.size,
                        displayed_filename=name,
                    )
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != published.sha256:
                part.unlink()
                raise CheckpointError(f"{name} of {self.source} was damaged on its way, and was deleted. Try again")

    def _url(self, name: str) -> str:
        return hf_hub_url(self.source, name, revision=self.commit)

    def _download(self, name: str, revision: str | None) -> Path:
        with self._translating_errors(name):
            return Path(
                hf_hub_download(
                    self.source,
                    name,
                    revision=revision,
                    token=self.token,
                    cache_dir=self.cache_dir,
                    local_files_only=self.local_files_only,
                )
            )

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise CheckpointError(f"{self.source} is gated. Accept its terms on the Hub, and give a token") from None
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            raise CheckpointError(
                f"{self.source} is neither a folder nor a model on the Hub. Check the name; a private one needs a token"
            ) from None
        except errors.RevisionNotFoundError:
            raise CheckpointError(f"{self.source} has no revision {self.revision!r}") from None
        except errors.RemoteEntryNotFoundError:
            raise missing_file_error(self.source, name) from None
        except Exception as error:  # the HTTP client's errors have no common base with the Hub's
            raise CheckpointError(
                f"The {name} of {self.source} cannot be fetched from the Hub: {one_line(str(error), 200)}"
                + (". If it is meant to be a folder, check the path" if name == self.anchor else "")
            ) from error
