import pytest
import torch

from tepals.core.frames import Frame, FrameReader, encode_frame
from tepals.core.messages import Heartbeat
from tepals.model.states.codec import decode, encode

VIEWS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.t(),
    "strided": lambda tensor: tensor[1:, ::3],
    "expanded": lambda tensor: tensor[:1].expand(4, -1),
    "empty": lambda tensor: tensor[:, :0],
    "scalar": lambda tensor: tensor[2, 3],
}
BITS = {torch.float64: torch.int64, torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", BITS, ids=str)
def test_every_float_crosses_the_wire_bit_for_bit(dtype, view):
    # Random bits include NaN with payloads, infinities and subnormals.
    noise = torch.randint(0, 256, (64, 1024), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sent = view(noise.view(dtype))
    frame = Frame(Heartbeat(), {"odd": encode(torch.ones(3, dtype=torch.uint8)), "hidden": encode(sent)})
    (arrived,) = FrameReader().feed(b"".join(encode_frame(frame)))
    received = decode(arrived.tensors["hidden"])
    assert (received.dtype, received.shape) == (dtype, sent.shape)
    assert torch.equal(received.view(BITS[dtype]), view(noise.view(BITS[dtype])))
