"""A server's life: check the settings, join, choose a span, load it, serve, and drain to move or to stop."""

import asyncio
import dataclasses
import gc
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from typing import Any, TypeVar

import psutil

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.pages import PageLedger, pages_for
from tepals.core.records import CHOOSING, JOINING, MAX_NAME_LENGTH, OFFLINE, ONLINE, ServerRecord
from tepals.core.scheduler import Scheduler
from tepals.core.text import one_line
from tepals.model.checkpoint import Checkpoint
from tepals.model.pruning import resolve_dtype
from tepals.model.sizing import blocks_that_fit
from tepals.model.span import SpanSettings, load_span, resolve_device
from tepals.model.tuning import release_memory
from tepals.model.versions import untested_libraries
from tepals.net.dialer import Dialer
from tepals.net.node import Node, NodeConfig
from tepals.server.announcer import Announcer
from tepals.server.config import ServerConfig
from tepals.server.measure import decode_throughput
from tepals.server.placer import choose_span, wait_for_better_span
from tepals.server.sessions import Request, Sessions
from tepals.server.status import Status
from tepals.server.worker import Worker

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_WITHDRAW_SECONDS = 2.0


class Server:
    def __init__(self, checkpoint: Checkpoint, config: ServerConfig, node_config: NodeConfig) -> None:
        self._checkpoint, self._config = checkpoint, config
        self._node = Node(node_config, lambda *stream: self._sessions.serve_link(*stream))
        self._dialer = Dialer(self._node, limits.MAX_UNSENT_BYTES)
        self._compute = ThreadPoolExecutor(1, thread_name_prefix="tepals-compute")
        self._worker: Worker | None = None
        self._stopping = asyncio.Event()
        self._has_served = False

    def drain(self) -> bool:
        """Asks `run` to return once its sessions have moved or ended. False means that cancelling it loses nothing."""
        if self._stopping.is_set() or self._worker is None:
            return False
        self._stopping.set()
        return True

    def status(self) -> Status | None:
        """None until it has first served."""
        if not self._has_served:
            return None
        record, scheduler = self._announcer.record, self._sessions.scheduler
        return Status(
            model_name=one_line(record.model_name),
            model_blocks=record.model_blocks,
            blocks=record.blocks,
            activity={ONLINE: "serving", JOINING: "moving here", OFFLINE: "draining"}[record.state],
            sessions=len(scheduler.sessions),
            used_tokens=record.cache_tokens - scheduler.ledger.free * limits.PAGE_TOKENS,
            cache_tokens=record.cache_tokens,
            tokens_served=self._sessions.tokens_served,
            memory_bytes=psutil.Process().memory_info().rss,
        )

    async def run(self) -> None:
        """Serves until it has drained, or is cancelled."""
        for library in untested_libraries():
            logger.warning("This release was not tested with %s", library)
        settings = await self._off_loop(self._resolve)
        scheduler = Scheduler[Request](PageLedger(pages_for(settings.cache_tokens)), self._config.prefill_tokens)
        self._sessions = Sessions(scheduler, self._model_config, self._checkpoint.fingerprint, self._dialer)
        gc.freeze()  # the libraries' objects live for ever, and a full collection of them would stall a step

        async with AsyncExitStack() as running:
            running.callback(self._compute.shutdown, wait=False)
            await running.enter_async_context(self._node)
            for address in await self._node.addresses():
                logger.info("Listening at %s", address)
            self._announcer = Announcer(self._node, self._first_record(settings), self._config, self._load)
            running.push_async_callback(self._withdraw)
            await _first(self._serve_spans(settings), self._announcer.keep_announcing())

    async def _off_loop(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._compute, work)

    def _resolve(self) -> SpanSettings:
        """Finds what mistakes it can before anything is announced or downloaded."""
        config, device, name = self._config, resolve_device(self._config.device), self._checkpoint.name
        self._model_config = model = self._checkpoint.config()
        whole, dtype = Blocks(0, model.num_hidden_layers), resolve_dtype(config.torch_dtype, model)
        if (blocks := config.block_indices) is None:
            blocks = Blocks(0, config.num_blocks or blocks_that_fit(model, device, dtype, config.attn_cache_tokens))
        elif config.num_blocks not in (None, len(blocks)):
            raise InvalidRequestError(
                f"--block_indices {blocks} is not --num_blocks {config.num_blocks}. Give only one"
            )
        if not whole.holds(blocks):
            flag = f"--block_indices is {blocks}" if config.block_indices else f"--num_blocks is {len(blocks)}"
            raise InvalidRequestError(f"{flag}, but {name} has blocks {whole}")
        logger.info("Model %s has the fingerprint %s", name, self._checkpoint.fingerprint)
        tuned = config.kernels == "auto"
        return SpanSettings(
            blocks=blocks, device=device, dtype=dtype, cache_tokens=config.attn_cache_tokens, tuned=tuned
        )

    def _first_record(self, settings: SpanSettings) -> ServerRecord:
        config, model_blocks = self._config, self._model_config.num_hidden_layers
        has_choice = config.block_indices is None and len(settings.blocks) < model_blocks
        return ServerRecord(
            peer=self._node.peer,
            issued=0,
            expires=0,
            state=CHOOSING if has_choice else JOINING,
            version=version("tepals"),
            public_name=config.public_name,
            model=self._checkpoint.fingerprint,
            model_name=self._checkpoint.name.encode()[:MAX_NAME_LENGTH].decode(errors="ignore"),
            model_blocks=model_blocks,
            prefix=config.dht_prefix,
            start=settings.blocks.start,
            end=settings.blocks.end,
            movable=has_choice and config.balance_quality > 0,
            dtype=str(settings.dtype).removeprefix("torch."),
            device=settings.device.type,
            throughput=config.throughput or 0.0,
            cache_tokens=self._sessions.scheduler.ledger.total * limits.PAGE_TOKENS,
        )

    def _load(self) -> dict[str, Any]:
        return {
            "free_tokens": self._sessions.scheduler.ledger.free * limits.PAGE_TOKENS,
            "queue_seconds": self._worker.queue_seconds if self._worker else 0.0,
        }

    async def _serve_spans(self, settings: SpanSettings) -> None:
        blocks: Blocks | None = settings.blocks
        if self._announcer.record.state == CHOOSING:
            await self._announcer.announce()
            blocks = await choose_span(self._announcer)
        while blocks is not None and not self._stopping.is_set():
            await self._announcer.announce(state=JOINING, start=blocks.start, end=blocks.end)
            blocks = await self._serve_span(dataclasses.replace(settings, blocks=blocks))
            self._worker = None
            await self._off_loop(release_memory)

    async def _serve_span(self, settings: SpanSettings) -> Blocks | None:
        """Returns the span to move to, or None to stop."""
        announcer, blocks = self._announcer, settings.blocks
        logger.info("Loading blocks %s in %s on %s", blocks, announcer.record.dtype, settings.device)
        span = await self._off_loop(lambda: load_span(self._checkpoint, settings))
        # It is measured once. A figure that changed with each move could keep the swarm moving.
        throughput = announcer.record.throughput or await self._off_loop(lambda: decode_throughput(span))
        self._worker = Worker(span, self._sessions, self._compute, self._config.stall_timeout)
        self._sessions.admit(blocks)

        async def serve() -> None:
            while not await announcer.announce(state=ONLINE, throughput=throughput):
                await asyncio.sleep(1)
            logger.info(
                "Started: blocks %s of %s, as %s, at %.0f tokens/s a block",
                *(blocks, self._checkpoint.name, span.path, throughput),
            )
            self._has_served = True
            await announcer.keep_surveying(self._dialer)

        async def stop() -> None:
            await self._stopping.wait()

        async def serve_then_drain() -> Blocks | None:
            moves = [wait_for_better_span(announcer, self._config)] if announcer.record.movable else []
            target = await _first(serve(), stop(), *moves)
            if target is None:
                logger.info("Draining for up to %g s. Press Ctrl-C again to stop at once", self._config.drain_timeout)
                news: dict[str, Any] = {"state": OFFLINE}
            else:
                logger.info("Moving from blocks %s to %s, where the swarm is weaker", blocks, target)
                news = {"state": JOINING, "start": target.start, "end": target.end}
            await asyncio.gather(announcer.announce(**news), self._sessions.drain(self._config.drain_timeout))
            return target

        return await _first(serve_then_drain(), self._worker.run())

    async def _withdraw(self) -> None:
        logger.info("Stopping")
        self._sessions.shut()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._announcer.announce(state=OFFLINE), _WITHDRAW_SECONDS)
        await self._dialer.close()


async def _first(*jobs: Awaitable[Result | None]) -> Result | None:
    """The outcome of the first job to return or raise. The others are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
