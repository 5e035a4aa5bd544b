"""The wire format of a frame: a fixed prefix, a MessagePack header, then raw tensors."""

import math
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import msgspec

from tepals.core.errors import ProtocolError
from tepals.core.limits import MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES, MAX_TENSORS
from tepals.core.messages import KINDS, Heartbeat, Message
from tepals.core.tensors import ITEM_BYTES, RawTensor

MAGIC = b"TP"
VERSION = 1
PREFIX = struct.Struct("!2sBBII")  # magic, version, kind, header bytes, payload bytes

NO_TENSORS: Mapping[str, RawTensor] = MappingProxyType({})


class Frame(NamedTuple):
    message: Message
    tensors: Mapping[str, RawTensor] = NO_TENSORS


_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BYTES)], ...], msgspec.Meta(max_length=8)]
_Specs = Annotated[list[tuple[str, str, _Shape]], msgspec.Meta(max_length=MAX_TENSORS)]
_KIND_OF = {message: kind for kind, message in KINDS.items()}
_DECODERS: dict[int, msgspec.msgpack.Decoder[Any]] = {
    kind: msgspec.msgpack.Decoder(tuple[message, _Specs])  # type: ignore[valid-type]
    for kind, message in KINDS.items()
}


def encode_frame(frame: Frame) -> list[bytes | bytearray]:
    """The buffers to write, in order. The tensors' bytes are not copied."""
    specs = [(name, tensor.dtype, tensor.shape) for name, tensor in frame.tensors.items()]
    header = msgspec.msgpack.encode((frame.message, specs))
    payload = [tensor.data for tensor in frame.tensors.values()]
    prefix = PREFIX.pack(MAGIC, VERSION, _KIND_OF[type(frame.message)], len(header), sum(map(len, payload)))
    return [prefix, header, *payload]


class FrameReader:
    """Parses a stream into frames. It holds only bytes that have arrived, and at most one frame of them.

    Each tensor's buffer grows as its bytes arrive, so a large frame is never copied in one go.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()  # bytes that are not yet parsed
        self._frame: Frame | None = None  # whose header has been parsed, and whose payload is arriving
        self._unfilled = deque[tuple[bytearray, int]]()  # its incomplete buffers, each with its full size
        self._payload_bytes = 0  # of it that have arrived

    def __len__(self) -> int:
        return len(self._buffer) + self._payload_bytes

    def feed(self, data: bytes | bytearray) -> Iterator[Frame]:
        """Yields the frames that `data` completes."""
        self._buffer += data
        while frame := self._frame or self._take_header():
            self._frame = frame
            if not self._take_payload():
                return
            self._frame = None
            self._payload_bytes = 0
            yield frame

    def _take_header(self) -> Frame | None:
        """The next frame, with its tensors still empty, if all of its header has arrived."""
        if len(self._buffer) < PREFIX.size:
            return None
        kind, header_bytes, payload_bytes = self._prefix()
        if len(self._buffer) < (end := PREFIX.size + header_bytes):
            return None
        header = self._buffer[PREFIX.size : end]
        del self._buffer[:end]
        if kind in KINDS:
            return self._parse(kind, header, payload_bytes)
        self._unfilled.append((bytearray(), payload_bytes))
        return Frame(Heartbeat())  # a kind from a later release shows only that its sender is alive

    def _take_payload(self) -> bool:
        """Moves arrived bytes into the frame's tensors. Returns whether they are complete."""
        while self._unfilled:
            data, size = self._unfilled[0]
            piece = self._buffer[: size - len(data)]
            del self._buffer[: len(piece)]
            data += piece
            self._payload_bytes += len(piece)
            if len(data) < size:
                return False
            self._unfilled.popleft()
        return True

    def _prefix(self) -> tuple[int, int, int]:
        magic, version, kind, header_bytes, payload_bytes = PREFIX.unpack_from(self._buffer)
        if magic != MAGIC:
            raise ProtocolError("the stream does not carry Tepals frames")
        if version != VERSION:
            raise ProtocolError(f"frames of version {version} were sent to a peer that reads version {VERSION}")
        if header_bytes > MAX_HEADER_BYTES or payload_bytes > MAX_PAYLOAD_BYTES:
            raise ProtocolError(
                f"a frame has {header_bytes} bytes of header and {payload_bytes} of tensors; "
                f"the limits are {MAX_HEADER_BYTES} and {MAX_PAYLOAD_BYTES}"
            )
        return kind, header_bytes, payload_bytes

    def _parse(self, kind: int, header: bytearray, payload_bytes: int) -> Frame:
        try:
            message, specs = _DECODERS[kind].decode(header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed {KINDS[kind].__name__} frame: {error}") from None
        tensors = {}
        left = payload_bytes
        for name, dtype, shape in specs:
            if dtype not in ITEM_BYTES:
                raise ProtocolError(f"a tensor has the unknown dtype {dtype[:20]!r}")
            size = math.prod(shape) * ITEM_BYTES[dtype]
            # An empty tensor has no bytes to bound its other dimensions.
            if size > left or math.prod(filter(None, shape)) > MAX_PAYLOAD_BYTES:
                raise ProtocolError(f"a tensor of shape {shape} does not fit its frame")
            tensors[name] = RawTensor(dtype, shape, bytearray())
            self._unfilled.append((tensors[name].data, size))
            left -= size
        if left:
            raise ProtocolError(f"a frame has {left} bytes that belong to no tensor")
        return Frame(message, tensors)
