"""Traffic classes and pacing, on links whose streams the test carries by hand."""

import asyncio
import socket
from collections import deque

import pytest

from tepals.core.frames import Frame, FrameReader, encode_frame
from tepals.core.messages import Close, Copy, Heartbeat, Open, Piece, Step
from tepals.core.pacing import QUEUE_SECONDS, Pacer
from tepals.core.tensors import RawTensor
from tepals.net.link import Link
from tepals.net.uplink import Uplink

A, B = b"a" * 16, b"b" * 16


def hidden(tokens):
    return {"hidden": RawTensor("uint8", (1, tokens, 4096), bytearray(range(256)) * 16 * tokens)}


async def linked(arrived, uplink=None):
    """A link to a peer that appends what it gets to `arrived`."""
    ends = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    ours, theirs = Link("b", ends[0], patience=100, uplink=uplink), Link("a", ends[1], patience=100)
    ours.tasks = [asyncio.create_task(each.run(arrived.append)) for each in (ours, theirs)]
    await ours.ping()
    return ours


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_decode_passes_prefill_which_passes_copies_even_of_another_link_and_all_arrive_whole():
    async def scenario():
        uplink = Uplink()
        to_server, to_client = [await linked(arrived, uplink) for _ in range(2)]
        for number in range(3):
            to_server.send(Step(A, number, 0), hidden(256))
        to_client.send(Copy(A, 0), hidden(256))
        to_server.send(Step(A, 3, 0), hidden(1))  # which is small, but must keep its place in its session
        to_server.send(Step(B, 0, 0), hidden(1))
        await until(lambda: len(arrived) == 6)

    arrived = []
    asyncio.run(scenario())
    assert [frame.message for frame in arrived] == [Step(B, 0, 0), *(Step(A, n, 0) for n in range(4)), Copy(A, 0)]
    assert all(frame.tensors == hidden(frame.tensors["hidden"].shape[1]) for frame in arrived)


def test_sessions_take_turns_and_closing_one_drops_what_has_not_left():
    async def scenario():
        link = await linked(arrived)
        for session in (A, A, A, B, B, A):
            link.send(Step(session, 0, 0), hidden(256))
        link.when_delivered(B, outcomes.append)
        await until(lambda: len(arrived) == 6)
        for _ in range(200):
            link.send(Step(A, 1, 0), hidden(256))
        link.when_delivered(A, outcomes.append)
        link.send(Close(A))
        await until(lambda: isinstance(arrived[-1].message, Close))

    arrived, outcomes = [], []
    asyncio.run(scenario())
    assert [frame.message.session for frame in arrived[:6]] == [A, A, B, A, B, A]
    assert len(arrived) < 200
    assert outcomes == [True, False]


def test_a_released_peer_gets_whole_frames_in_order():
    async def scenario():
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        link, reader = Link("b", ours, patience=100), FrameReader()
        running = asyncio.create_task(link.run(lambda _: None))
        link.send(Step(A, 0, 0), hidden(64))
        link.send(Open(B, "model", 0, 1, 0))
        theirs[1].write(b"".join(encode_frame(Frame(Heartbeat()))))
        while not any(isinstance(each, Open) for each in messages):
            messages.extend(frame.message for frame in reader.feed(await theirs[0].read(1 << 20)))
        running.cancel()

    messages = []
    asyncio.run(scenario())
    assert [type(each) for each in messages if isinstance(each, Step | Open | Piece)] == [Step, Open]


@pytest.mark.parametrize("rtt", [0.001, 0.04, 0.3])
@pytest.mark.parametrize(("first", "then"), [(1.25e6, 1.25e6), (1e8, 2e6), (5e5, 5e7)])
def test_the_pace_fills_a_link_and_keeps_its_queue_short_even_when_it_changes(rtt, first, then):
    pacer, acknowledgements, now, free_at, sent, waits = Pacer(), deque(), 0.0, 0.0, 0, []
    pacer.note_rtt(rtt)
    while now < 60:
        while nbytes := pacer.next_piece:
            pacer.note_sent(nbytes, now, is_last=False)
            waits += [free_at - now] * (now > 50)
            sent += nbytes * (now > 50)
            free_at = max(free_at, now) + nbytes / (first if now < 10 else then)
            acknowledgements.append(free_at + rtt)
        pacer.note_acknowledged(now := acknowledgements.popleft())
    assert sent / 10 > 0.95 * then
    assert max(waits) < 2 * QUEUE_SECONDS
    assert pacer.rate == pytest.approx(then, rel=0.05)
