"""A server's life: check the settings, join, choose a span, load it, serve, and drain to move or to stop."""

import asyncio
import gc
import itertools
import logging
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from typing import Any, TypeVar

import psutil

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError
from tepals.core.pages import PageAllocator
from tepals.core.prefill_budget import PrefillBudget
from tepals.core.records import CHOOSING, JOINING, MAX_NAME_LENGTH, OFFLINE, ONLINE, ServerRecord
from tepals.core.retry import doubling
from tepals.core.sanitize import one_line
from tepals.core.scheduler import Scheduler, SlidingWindow
from tepals.core.tensors import ITEM_BYTES
from tepals.model.chain import Chain
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.settings import SpanSettings
from tepals.model.states.compression import dtype_name, sent_by
from tepals.model.versions import untested_libraries
from tepals.net.dialer import Dialer
from tepals.net.node import Node, NodeConfig
from tepals.server.announcer import Announcer
from tepals.server.compute import ComputeThread
from tepals.server.config import ServerConfig
from tepals.server.first_load import load_first_span
from tepals.server.handler import Handler
from tepals.server.measure import Speeds, measure_compute
from tepals.server.neighbours import Neighbours
from tepals.server.placer import choose_span, wait_for_better_span
from tepals.server.plan import make_plan
from tepals.server.sessions import StepJob
from tepals.server.status import Status
from tepals.server.worker import Worker

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_WITHDRAW_SECONDS = 2.0
_LONGEST_STAY_SECONDS = 3600.0


class Server:
    def __init__(self, checkpoint: Checkpoint, config: ServerConfig, node_config: NodeConfig) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._node = Node(node_config, lambda *stream: self._handler.serve_link(*stream))
        self._dialer = Dialer(self._node, limits.MAX_UNSENT_BYTES)
        self._neighbours = Neighbours(
            self._dialer, lambda: self._announcer.others(), lambda seconds: self._announcer.rest(seconds)
        )
        self._compute = ComputeThread()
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
        """A snapshot for the live view, or None until it has first served."""
        if not self._has_served:
            return None
        record = self._announcer.record
        scheduler = self._scheduler
        return Status(
            model_name=one_line(record.model_name),
            model_blocks=record.model_blocks,
            blocks=record.blocks,
            activity={ONLINE: "serving", JOINING: "moving here", OFFLINE: "draining"}[record.state],
            sessions=scheduler.running,
            used_tokens=record.cache_tokens - scheduler.free_pages * limits.PAGE_TOKENS,
            cache_tokens=record.cache_tokens,
            tokens_served=self._handler.tokens_served,
            memory_bytes=psutil.Process().memory_info().rss,
        )

    async def run(self) -> None:
        """Serves until it has drained, or is cancelled."""
        for library in untested_libraries():
            logger.warning("This release was not tested with %s", library)
        self._compute.start()
        self._plan = plan = await self._compute.run(lambda: make_plan(self._checkpoint, self._config))
        model = await self._compute.run(lambda: self._checkpoint.fingerprint)
        logger.info("Model %s has the fingerprint %s", self._checkpoint.name, model)
        self._scheduler = Scheduler[StepJob](PageAllocator(0), PrefillBudget(*plan.prefill_tokens), plan.pass_tokens)
        self._handler = Handler(
            self._scheduler,
            plan.model,
            model,
            plan.adapters,
            self._neighbours,
            self._config,
            plan.buffers,
            self._dialer.uplink,
        )
        gc.freeze()  # the libraries' objects live for ever, and a full collection of them would stall a step

        async with AsyncExitStack() as running:
            running.callback(self._compute.stop)
            if self._config.throughput == "dry_run":
                span, worker = await self._load_span(plan.settings.blocks, None)
                await _first(self._measure(span), worker.run())
                return
            await running.enter_async_context(self._node)
            for address in await self._node.addresses():
                logger.info("Listening at %s", address)
            self._announcer = Announcer(self._node, self._first_record(plan.settings), self._config, self._current_load)
            running.push_async_callback(self._withdraw)
            await _first(self._serve_spans(), self._announcer.keep_announcing())

    def _first_record(self, settings: SpanSettings) -> ServerRecord:
        config = self._config
        model_blocks = self._plan.model.num_hidden_layers
        has_choice = config.block_indices is None and len(settings.blocks) < model_blocks
        return ServerRecord(
            peer=self._node.peer,
            issued=0,
            expires=0,
            started=time.time(),
            state=CHOOSING if has_choice else JOINING,
            version=version("tepals"),
            public_name=config.public_name,
            model=self._checkpoint.fingerprint,
            model_name=_clip_name(self._checkpoint.name),
            on_hub=self._checkpoint.repository is not None,
            revision=_clip_name(self._checkpoint.revision or ""),
            model_blocks=model_blocks,
            prefix=config.dht_prefix,
            start=settings.blocks.start,
            end=settings.blocks.end,
            movable=has_choice and config.balance_quality > 0,
            dtype=dtype_name(settings.dtype),
            quant_type=settings.quant_type,
            device=settings.devices[0].type,
            narrow=True,
            trains=not config.no_training,
            adapters=list(self._plan.adapters),
            adapter_digests=[lora.digest for lora in self._plan.adapters.values()],
            throughput=0.0 if isinstance(config.throughput, str) else config.throughput,
            max_length=config.inference_max_length or 0,
        )

    def _current_load(self) -> dict[str, Any]:
        return {
            "sessions": self._scheduler.running,
            "tokens_served": self._handler.tokens_served,
            "cache_tokens": self._scheduler.allocator.total * limits.PAGE_TOKENS,
            "free_tokens": self._scheduler.free_pages * limits.PAGE_TOKENS,
            "queue_seconds": self._worker.wait_seconds if self._worker else 0.0,
        }

    async def _serve_spans(self) -> None:
        blocks: Blocks | None = self._plan.settings.blocks
        if self._announcer.record.state == CHOOSING:
            await self._announcer.announce()
            blocks = await choose_span(self._announcer)
        span = None
        while blocks is not None and not self._stopping.is_set():
            await self._announcer.announce(state=JOINING, start=blocks.start, end=blocks.end)
            span, worker = await self._load_span(blocks, span)
            blocks = await _first(self._serve_span(span), worker.run())

    async def _load_span(self, blocks: Blocks, previous: Chain | None) -> tuple[Chain, Worker]:
        self._worker = None
        devices = " and ".join(str(device) for part in self._plan.parts for device in part.settings.devices)
        logger.info("Loading blocks %s in %s on %s", blocks, dtype_name(self._plan.settings.dtype), devices)
        if previous is None:
            span = await self._compute.run(lambda: load_first_span(self._checkpoint, self._config, self._plan, blocks))
            pool = span.pool
            self._scheduler.allocator = PageAllocator(pool.pages)
            if sliding := pool.sliding:
                self._scheduler.sliding_window = SlidingWindow(sliding.pool.window, PageAllocator(sliding.pool.pages))
        else:
            span = await self._compute.run(lambda: previous.moved(self._checkpoint, blocks))
        self._scheduler.state_tokens = await self._compute.run(span.state_tokens)
        self._worker = Worker(span, self._handler, self._compute, self._config.stall_timeout)
        self._handler.attach(span)
        return span, self._worker

    async def _measure(self, span: Chain) -> Speeds:
        anew = self._config.throughput != "auto"
        speeds = await measure_compute(span, self._handler, self._checkpoint.fingerprint, anew=anew)
        logger.info("Through one block, it decodes %.0f tokens/s and prefills %.0f", speeds.decode, speeds.prefill)
        return speeds

    async def _serve_span(self, span: Chain) -> Blocks | None:
        """Serves a span, and then drains it. Returns the blocks to move to, or None to stop."""
        announcer = self._announcer
        blocks = span.settings.blocks

        async def serve() -> None:
            speeds = {}
            # It is measured once. A figure that changed with each move could keep the swarm moving.
            if not announcer.record.throughput:
                measured = await self._measure(span)
                speeds = {"throughput": measured.decode, "prefill_throughput": measured.prefill}
            while not await announcer.announce(state=ONLINE, **speeds):
                await asyncio.sleep(1)
            logger.info(
                "Started: blocks %s of %s, as %s, at %.0f tokens/s a block",
                *(blocks, self._checkpoint.name, span.path, announcer.record.throughput),
            )
            self._has_served = True
            token_bytes = span.config.hidden_size * ITEM_BYTES[sent_by(span.settings.dtype, span.settings.quant_type)]
            is_measured = isinstance(self._config.throughput, str)
            probes = [announcer.keep_measuring_uplink(self._dialer, token_bytes)] if is_measured else []
            await asyncio.gather(announcer.keep_surveying(self._dialer, self._neighbours), *probes)

        async def stop() -> None:
            await self._stopping.wait()

        moves = [self._prepare_move(blocks)] if announcer.record.movable else []
        target = await _first(serve(), stop(), *moves)
        if target is None:
            longest = limits.MAX_DRAIN_SECONDS if self._config.drain_timeout is None else self._config.drain_timeout
            logger.info("Draining for up to %g s. Press Ctrl-C again to stop at once", longest)
        news = announcer.announce(state=OFFLINE if target is None else JOINING)
        await asyncio.gather(news, self._handler.drain(self._config.drain_timeout))
        return target

    async def _prepare_move(self, blocks: Blocks) -> Blocks:
        """Returns a better span once its weights are here, so that a failed download costs no working server."""
        for failures in itertools.count():
            target = await wait_for_better_span(self._announcer, self._config)
            logger.info("Moving from blocks %s to %s, where the swarm is weaker", blocks, target)
            await self._announcer.announce(state=JOINING, start=target.start, end=target.end)
            try:
                await asyncio.to_thread(self._checkpoint.fetch, self._checkpoint.of_blocks(target.indices.__contains__))
                break
            except CheckpointError as error:
                logger.warning("Staying on blocks %s. %s", blocks, error)
                await self._announcer.announce(state=ONLINE, start=blocks.start, end=blocks.end)
                await asyncio.sleep(
                    doubling(4 * self._config.mean_balance_check_period, failures, _LONGEST_STAY_SECONDS)
                )
        return target

    async def _withdraw(self) -> None:
        logger.info("Stopping")
        self._handler.shut()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._announcer.announce(state=OFFLINE), _WITHDRAW_SECONDS)
        await self._dialer.close()


def _clip_name(name: str) -> str:
    return name.encode(errors="replace")[:MAX_NAME_LENGTH].decode(errors="ignore")


async def _first(*awaitables: Awaitable[Result | None]) -> Result | None:
    """The outcome of the first awaitable to return or raise. The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
