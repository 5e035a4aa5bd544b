"""The LoRA adapters that a server can run: those that it hosts, and those that clients have lent it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from transformers import PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.core.limits import IDLE_ADAPTERS_PER_PEER, MAX_ADAPTERS
from tepals.core.messages import Fault, Lend, RefusedError
from tepals.core.records import MAX_NAME_LENGTH
from tepals.core.sanitize import one_line
from tepals.core.tensors import RawTensor
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.families.introspect import empty_layers
from tepals.model.lora.lora import Lora
from tepals.model.lora.peft_format import CONFIG_FILE, read_adapter
from tepals.model.states.codec import decode

_Key = tuple[str, str]  # a peer and a digest. Nobody can use, or detect, what another has lent


def read_hosted(sources: Sequence[str], model: Checkpoint) -> dict[str, Lora]:
    """Reads the adapters of `--adapters`, keyed by the names that clients ask for."""
    if len(sources) > MAX_ADAPTERS:
        raise InvalidRequestError(f"--adapters names {len(sources)}, and a server hosts at most {MAX_ADAPTERS}")
    hosted = {}
    for source in sources:
        adapter = replace(model, source=source, revision=None, anchor=CONFIG_FILE)
        _, lora, others = read_adapter(adapter, model.config())
        if others:
            raise CheckpointError(
                f"The adapter {source} also changes {one_line(min(others), 80)}, which servers do not hold. "
                "Clients can use it through load_adapter"
            )
        if adapter.name in hosted or len(adapter.name.encode()) > MAX_NAME_LENGTH:
            raise InvalidRequestError(f"Each adapter needs a short name of its own, and {adapter.name} is not one")
        hosted[adapter.name] = lora
    return hosted


class Adapters:
    """Finds adapters by digest: the hosted ones, and an LRU cache of lent ones."""

    def __init__(self, config: PreTrainedConfig, hosted: Mapping[str, Lora], room: int) -> None:
        """Lent adapters may take `room` bytes."""
        self._model_layers = empty_layers(config)
        self._room = room
        self._whole = {lora.digest: lora for lora in hosted.values()}
        self._hosted: dict[str, Lora | None] = {}
        self._recent: dict[_Key, Lora] = {}  # the least recently used first
        self._lent = WeakValueDictionary[_Key, Lora]()  # those, and any that a session or a training pass still holds

    def place(self, span: Blocks) -> None:
        """Cuts the hosted adapters down to the blocks that the server holds."""
        self._hosted = {digest: lora.within(span) for digest, lora in self._whole.items()}

    def verify(self, lend: Lend, tensors: Mapping[str, RawTensor]) -> tuple[str, Lora]:
        """Checks and hashes a lent adapter. It reads every weight and changes no state, so it runs in a thread."""
        if "weights" not in tensors:
            raise InvalidRequestError("An adapter has no weights")
        lora = Lora(lend.layers, decode(tensors["weights"]))
        # One peer may not fill more than half of the room.
        if (size := lora.weights.nbytes) > self._room // 2:
            raise InvalidRequestError(f"The adapter has {size >> 20} MiB, and this server takes {self._room >> 21}")
        lora.check(self._model_layers)
        return lora.digest, lora

    def take(self, peer: str, digest: str, lora: Lora, make_room: Callable[[], None]) -> None:
        """Caches a verified adapter. If there is no room, it calls `make_room`, and then evicts unused adapters."""
        size = lora.weights.nbytes
        if (key := (peer, digest)) in self._lent:
            return
        if not self._has_room(peer, size):
            make_room()
        while not self._has_room(peer, size) and (victim := self._next_victim(peer, size)):
            del self._recent[victim]
        if not self._has_room(peer, size):
            raise RefusedError(Fault.BUSY, "it holds as many adapters as it has room for")
        self._lent[key] = self._recent[key] = lora
        for old in [each for each in self._recent if each[0] == peer][:-IDLE_ADAPTERS_PER_PEER]:
            del self._recent[old]

    def find(self, peer: str, digest: str) -> Lora | None:
        """The adapter that a request names. None means that it names none, or one that leaves this span alone."""
        if not digest or digest in self._hosted:
            return self._hosted.get(digest)
        if (lora := self._lent.get(key := (peer, digest))) is None:
            raise RefusedError(Fault.NO_ADAPTER, "it does not have the adapter")
        if self._recent.pop(key, None):
            self._recent[key] = lora
        return lora

    def is_hosted(self, digest: str) -> bool:
        return digest in self._hosted

    def _held(self, peer: str | None = None) -> int:
        return sum(lora.weights.nbytes for key, lora in self._lent.items() if peer in (None, key[0]))

    def _has_room(self, peer: str, size: int) -> bool:
        return self._held() + size <= self._room and self._held(peer) + size <= self._room // 2

    def _next_victim(self, peer: str, size: int) -> _Key | None:
        """The least recently used adapter to evict. A peer that is over its quota evicts only its own."""
        own_only = self._held(peer) + size > self._room // 2
        return next((key for key in self._recent if key[0] == peer or not own_only), None)
