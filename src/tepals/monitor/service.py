"""The monitor's entry points: `serve` for `tepals monitor`, and `read_state_once` for `tepals status`."""

import asyncio
import logging
import resource
import socket
from contextlib import closing, suppress
from pathlib import Path

from tepals.monitor.app import make_app
from tepals.monitor.commands import JoinInfo
from tepals.monitor.history import History
from tepals.monitor.publisher import Publisher
from tepals.monitor.report import build_state
from tepals.monitor.schema import State
from tepals.monitor.watcher import MAX_SERVERS, Watcher
from tepals.net.node import Node, NodeConfig
from tepals.web.site import Site, url_of

logger = logging.getLogger(__name__)


async def serve(config: NodeConfig, join_info: JoinInfo, period: float, path: Path, listener: socket.socket) -> None:
    _raise_open_file_limit()
    history = History(path)
    history.open()
    with closing(history):
        async with Node(config) as node, Watcher(node, period) as watcher:
            publisher = Publisher(history, join_info, period)
            await asyncio.to_thread(publisher.publish, watcher.snapshot())
            logger.info("Keeping history in %s", path)
            logger.info("The monitor is at %s", url_of(listener))
            await asyncio.gather(publisher.follow(watcher), Site(make_app(publisher, watcher.reach)).serve([listener]))


async def read_state_once(config: NodeConfig, join_info: JoinInfo, period: float) -> State:
    _raise_open_file_limit()
    async with Node(config) as node, Watcher(node, period) as watcher:
        return build_state(watcher.snapshot(), join_info, period)


def _raise_open_file_limit() -> None:
    """Raises RLIMIT_NOFILE: each server takes a socket, and a shell often allows only 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 4 * MAX_SERVERS if hard == resource.RLIM_INFINITY else min(hard, 4 * MAX_SERVERS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
