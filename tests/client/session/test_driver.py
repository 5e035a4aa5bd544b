"""The driver on an event loop, with links that echo, spoil or die."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from tepals.client.config import ClientConfig
from tepals.client.session.driver import Driver
from tepals.client.session.pipeline import Pipeline
from tepals.client.session.prefix_cache import prefix_cache_of
from tepals.client.session.replay_log import Chunk, ReplayLog
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.swarm.planner import Planner
from tepals.client.swarm.servers import Servers
from tepals.core.blocks import Blocks
from tepals.core.errors import TepalsError
from tepals.core.frames import Frame
from tepals.core.messages import Output, Step
from tepals.core.routing import RemoteSpan
from tepals.model.states.codec import decode, encode
from tepals.model.states.inputs import Inputs
from tepals.net.dialer import ServerLink

TOKEN = torch.ones(1, 1, 4)


class EchoLink:
    """To a server of one block, which multiplies its input by `factor`."""

    ended, parted, progress_at, loss = None, False, 0.0, ServerLink.loss

    def __init__(self, peer, factor):
        self.peer, self.factor, self.listeners, self.lent = peer, factor, {}, []

    def send(self, message, tensors=None):
        if isinstance(message, Step):
            hidden = decode(tensors["hidden"]) * self.factor
            kept = hidden if message.keep is None else hidden[:, hidden.shape[1] - message.keep :]
            answer = Frame(Output(message.session, message.number), {"hidden": encode(kept)})
            asyncio.get_running_loop().call_soon(self.listeners[message.session].on_frame, answer)

    def die(self):
        self.ended = "lost"
        for channel in list(self.listeners.values()):
            channel.on_end()


class EchoServers(Servers):
    def __init__(self, *factors, **settings):
        self.settings = ClientConfig(use_server_to_server=False, **settings)
        super().__init__(None, "model", lambda: self.settings)
        self.links = {str(block): EchoLink(str(block), factor) for block, factor in enumerate(factors)}
        self.dialer.link = self.link
        for block, peer in enumerate(self.links):
            always = dict.fromkeys(("can_hold", "serves"), lambda *_: True)
            span = {"start": block, "end": block + 1, "blocks": Blocks(block, block + 1)}
            idle = {
                "issued": 0,
                "free_tokens": 1 << 30,
                "trains": True,
                "takes": "",
                "upload_seconds": 0,
                "prefill_throughput": 0,
            }
            self._records[peer] = SimpleNamespace(peer=peer, **idle, **span, **always)

    async def link(self, peer):
        return self.links[peer]

    async def refresh(self, *_, **__):
        pass

    def hint(self, _):
        return ""

    def driver(self, scope=None):
        return Driver(Pipeline(ReplayLog(), Blocks(0, len(self.links))), self, PinnedAdapter(), 0, scope)

    async def step(self, driver, hidden, position=0, keep=None):
        driver.submit(Chunk(position, Inputs(hidden), {0: hidden}, None, keep).split(), self.settings, done := Future())
        return await asyncio.wait_for(asyncio.wrap_future(done), 30)


@pytest.fixture(autouse=True)
def route_by_every_holder(monkeypatch):
    async def route(self, blocks, mode=""):
        records = await self._wait_until_held(blocks)
        return [RemoteSpan(each.peer, each.start, each.end) for each in records if blocks.overlaps(each.blocks)]

    monkeypatch.setattr(Planner, "route", route)


def test_a_server_that_only_sends_nan_does_not_put_off_the_route_timeout():
    servers = EchoServers(torch.nan, max_retries=None, route_timeout=0.3, min_backoff=0.02, max_backoff=0.05)
    with pytest.raises(TepalsError, match="not finite"):
        asyncio.run(servers.step(servers.driver(), TOKEN))


def test_giving_up_lets_go_of_every_hop_that_was_lost_at_once():
    async def scenario():
        await servers.step(driver, TOKEN)
        for link in servers.links.values():
            link.die()
        await servers.step(driver, TOKEN, 1)

    servers = EchoServers(1, 1, max_retries=0)
    driver = servers.driver()
    with pytest.raises(TepalsError, match="lost"):
        asyncio.run(scenario())
    assert not driver._channels


def test_the_prefix_cache_holds_no_more_memory_than_it_counts():
    async def growing_chat():
        for length in range(200, 2001, 200):
            await servers.step(driver := servers.driver(scope=""), text[:, :length].clone(), keep=1)
            driver.leave()

    servers, text = EchoServers(1), torch.randn(1, 2000, 16)
    asyncio.run(growing_chat())
    parked = prefix_cache_of(servers)._parked
    tensors = [each for entry in parked for chunk in entry.chunks for each in chunk.states.values()]
    held = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    assert text.nbytes <= sum(held.values()) <= sum(entry.nbytes for entry in parked)
