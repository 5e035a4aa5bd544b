"""A real handler, worker and span in this process, with clients on socket pairs in place of libp2p."""

import asyncio
import gc
import hashlib
import socket
import threading
import weakref
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import uvloop

from tepals.core import limits
from tepals.core.messages import Lend, LoraLayer, Open, Output, Pass, Step
from tepals.core.pages import PageAllocator
from tepals.core.prefill_budget import PrefillBudget
from tepals.core.scheduler import Scheduler
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.lora import lora as lora_module
from tepals.model.lora.lora import Lora
from tepals.model.states.codec import decode, encode
from tepals.net import link as link_module
from tepals.net.link import Link
from tepals.server import handler as handler_module
from tepals.server import sessions, training
from tepals.server.adapters import Adapters
from tepals.server.compute import ComputeThread
from tepals.server.config import ServerConfig
from tepals.server.first_load import load_first_span
from tepals.server.handler import Handler
from tepals.server.plan import make_plan
from tepals.server.worker import Worker
from tests.models import HIDDEN, assert_close, local_blocks, states
from tests.swarm import PATIENCE

KEY = bytes(16)
CONFIG = ServerConfig(device="cpu", torch_dtype="float32", prefill_tokens=16)
QUERY = LoraLayer(1, "self_attn.q_proj", 2, HIDDEN, HIDDEN, 1.0)


@pytest.fixture(scope="module")
def span(llama):
    plan = make_plan(Checkpoint(llama), CONFIG)
    return load_first_span(Checkpoint(llama), CONFIG, plan, plan.settings.blocks)


@asynccontextmanager
async def serving(span):
    """Yields a function that connects a peer, and returns its link and a queue of the replies."""
    scheduler = Scheduler(PageAllocator(64), PrefillBudget(16, 16), 1000)
    handler = Handler(scheduler, span.config, "model", {}, None, CONFIG)
    handler.attach(span)
    compute = ComputeThread()
    compute.start()
    tasks = [asyncio.create_task(Worker(span, handler, compute, PATIENCE).run())]

    async def connect(peer="client"):
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        link, replies = Link(peer, ours, patience=PATIENCE), asyncio.Queue()
        tasks.extend(map(asyncio.create_task, [link.run(replies.put_nowait), handler.serve_link(peer, *theirs)]))
        return link, replies

    try:
        async with asyncio.timeout(PATIENCE):
            yield connect
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        compute.stop()


@pytest.fixture
def held(monkeypatch):
    """Holds each adapter's verification, once `began` is set, until `released` is."""
    events, verify = SimpleNamespace(began=threading.Event(), released=threading.Event()), Adapters.verify

    def hold(*args):
        events.began.set()
        assert events.released.wait(PATIENCE)
        return verify(*args)

    monkeypatch.setattr(Adapters, "verify", hold)
    yield events
    events.released.set()


def adapter(value=0.0):
    """The digest of an adapter, and the frame that lends it. With zeros, it changes no output."""
    lora = Lora((QUERY,), torch.full([QUERY.size], value))
    return lora.digest, (Lend(KEY, lora.layers), {"weights": encode(lora.weights)})


def test_hashing_checking_and_encoding_stay_off_the_event_loop(span, llama, monkeypatch):
    digest, lend = adapter()
    hidden = states(1, 40)
    threads = {}

    def spy(name, function):
        def call(*args):
            threads.setdefault(name, set()).add(threading.current_thread())
            return function(*args)

        return call

    spied = {lora_module: ["is_finite"], training: ["is_finite", "encode"], sessions: ["is_finite", "compress"]}
    for module, names in spied.items():
        for name in names:
            monkeypatch.setattr(module, name, spy((module, name), getattr(module, name)))
    for module in (lora_module, training):
        monkeypatch.setattr(module, "hashlib", SimpleNamespace(sha256=spy((module, "sha256"), hashlib.sha256)))

    async def talk():
        async with serving(span) as connect:
            link, replies = await connect()
            link.send(*lend)
            link.send(Open(KEY, "model", 0, 8, 0.0, digest))
            link.send(Step(KEY, 0, 0), {"hidden": encode(hidden)})
            stepped = await replies.get()
            link.send(Pass(KEY, "model", 0, 8, digest), {"hidden": encode(hidden), "gradient": encode(hidden)})
            return stepped, await replies.get()

    stepped, trained = uvloop.run(talk())
    assert_close(decode(stepped.tensors["hidden"]), local_blocks(llama, hidden))
    assert trained.tensors.keys() == {"hidden", "adapter"}
    assert len(threads) == 7
    assert [name for name, used in threads.items() if threading.current_thread() in used] == []


@pytest.mark.parametrize(("value", "answers"), [(0.0, ["output"]), (torch.nan, ["invalid", "no_adapter"])])
def test_a_request_waits_for_the_adapter_before_it_while_other_peers_are_served(span, held, value, answers):
    digest, lend = adapter(value)

    async def talk():
        async with serving(span) as connect:
            link, replies = await connect()
            link.send(*lend)
            link.send(Pass(KEY, "model", 0, 8, digest), {"hidden": encode(states(1, 2))})
            await asyncio.to_thread(held.began.wait, PATIENCE)
            other, others_replies = await connect("other")
            other.send(Open(KEY, "model", 0, 8, 0.0))
            other.send(Step(KEY, 0, 0), {"hidden": encode(states(1, 1))})
            assert (await others_replies.get()).message == Output(KEY, 0)
            assert replies.empty()
            held.released.set()
            return [getattr((await replies.get()).message, "fault", "output") for _ in answers]

    assert uvloop.run(talk()) == answers


def test_a_peer_is_not_taken_for_silent_while_its_adapter_is_verified(span, held, monkeypatch):
    monkeypatch.setattr(link_module, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(handler_module, "CLIENT_PATIENCE", 0.2)

    async def talk():
        async with serving(span) as connect:
            link, _ = await connect()
            link.send(*adapter()[1])
            await asyncio.to_thread(held.began.wait, PATIENCE)
            for _ in range(60):  # three times the server's patience, in its own ticks
                await asyncio.sleep(link_module.TICK_SECONDS)
            held.released.set()
            await link.ping()
            return link.ended

    assert uvloop.run(talk()) is None


def test_adapters_that_wait_to_be_verified_count_as_waiting_work(span, held, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_BYTES", 100)
    digest, lend = adapter()

    async def talk():
        async with serving(span) as connect:
            first, replies = await connect()
            first.send(*lend)
            await asyncio.to_thread(held.began.wait, PATIENCE)
            second, seconds_replies = await connect()
            second.send(*lend)
            assert (await seconds_replies.get()).message.fault == "busy"
            held.released.set()
            first.send(Pass(KEY, "model", 0, 8, digest), {"hidden": encode(states(1, 2))})
            assert (await replies.get()).message == Output(KEY, 0)

    uvloop.run(talk())


def test_work_that_raises_is_freed_without_the_garbage_collector():
    def fail(_):
        raise ValueError

    async def run():
        compute = ComputeThread()
        compute.start()
        work = partial(fail, states(1, 1))
        tensor = weakref.ref(work.args[0])
        with suppress(ValueError):
            await compute.run(work)
        del work
        await compute.run(lambda: None)
        compute.stop()
        return tensor()

    gc.disable()
    try:
        assert uvloop.run(run()) is None
    finally:
        gc.enable()


@pytest.mark.parametrize("gradient", [states(1, 2) * torch.nan, states(1, 3)], ids=["NaN", "shape"])
def test_a_bad_gradient_is_refused_and_the_next_training_pass_runs(span, gradient):
    async def talk():
        async with serving(span) as connect:
            link, replies = await connect()
            link.send(Pass(KEY, "model", 0, 8), {"hidden": encode(states(1, 2)), "gradient": encode(gradient)})
            link.send(Pass(KEY, "model", 0, 8), {"hidden": encode(states(1, 2))})
            return [(await replies.get()).message for _ in range(2)]

    refusal, output = uvloop.run(talk())
    assert refusal.fault == "invalid"
    assert "gradient must be finite floats" in refusal.reason
    assert output == Output(KEY, 0)
