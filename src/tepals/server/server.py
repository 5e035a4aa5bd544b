"""A server's life: check the settings, join, load, announce, serve, withdraw."""

import asyncio
import gc
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from typing import TypeVar

from msgspec.structs import replace
from transformers import PreTrainedConfig

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError, NetworkError
from tepals.core.pages import PageLedger, pages_for
from tepals.core.records import JOINING, MAX_NAME_LENGTH, OFFLINE, ONLINE, ServerRecord
from tepals.core.retry import doubling
from tepals.core.scheduler import Scheduler
from tepals.model.checkpoint import Checkpoint
from tepals.model.pruning import resolve_dtype
from tepals.model.span import SpanSettings, load_span, resolve_device
from tepals.model.versions import untested_libraries
from tepals.net.dialer import Dialer
from tepals.net.node import Node, NodeConfig
from tepals.server.config import ServerConfig
from tepals.server.measure import decode_throughput
from tepals.server.sessions import Request, Sessions
from tepals.server.worker import Worker

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_WITHDRAW_SECONDS = 2.0
_FIRST_SURVEY_SECONDS = 2.0  # servers often start together, so the first looks for neighbours come quickly


class Server:
    def __init__(self, checkpoint: Checkpoint, config: ServerConfig, node_config: NodeConfig) -> None:
        self._checkpoint, self._config = checkpoint, config
        self._node = Node(node_config, lambda *stream: self._sessions.serve_link(*stream))
        self._dialer = Dialer(self._node, limits.MAX_UNSENT_BYTES)
        self._compute = ThreadPoolExecutor(1, thread_name_prefix="tepals-compute")
        self._worker: Worker | None = None

    async def run(self) -> None:
        """Serves until it is cancelled."""
        for library in untested_libraries():
            logger.warning("This release was not tested with %s", library)
        model_config, settings = await self._off_loop(self._resolve)
        scheduler = Scheduler[Request](PageLedger(pages_for(settings.cache_tokens)), self._config.prefill_tokens)
        self._sessions = Sessions(scheduler, model_config, self._checkpoint.fingerprint, settings.blocks, self._dialer)

        async with AsyncExitStack() as running:
            running.callback(self._compute.shutdown, wait=False)
            await running.enter_async_context(self._node)
            for address in await self._node.addresses():
                logger.info("Listening at %s", address)
            self._record = self._first_record(model_config, settings)
            running.push_async_callback(self._withdraw)
            await _together(self._keep_announcing(), self._load_and_serve(settings))

    async def _off_loop(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._compute, work)

    def _resolve(self) -> tuple[PreTrainedConfig, SpanSettings]:
        """Finds what mistakes it can before anything is announced or downloaded."""
        config, device = self._config, resolve_device(self._config.device)
        model_config = self._checkpoint.config()
        whole = Blocks(0, model_config.num_hidden_layers)
        blocks = whole if config.block_indices is None else config.block_indices
        if not whole.holds(blocks):
            raise InvalidRequestError(f"--block_indices is {blocks}, but {self._checkpoint.name} has blocks {whole}")
        dtype = resolve_dtype(config.torch_dtype, model_config)
        logger.info("Model %s has the fingerprint %s", self._checkpoint.name, self._checkpoint.fingerprint)
        return model_config, SpanSettings(
            blocks=blocks,
            device=device,
            dtype=dtype,
            cache_tokens=config.attn_cache_tokens,
            tuned=config.kernels == "auto",
        )

    def _first_record(self, model_config: PreTrainedConfig, settings: SpanSettings) -> ServerRecord:
        return ServerRecord(
            peer=self._node.peer,
            issued=0,
            expires=0,
            state=JOINING,
            version=version("tepals"),
            model=self._checkpoint.fingerprint,
            model_name=self._checkpoint.name.encode()[:MAX_NAME_LENGTH].decode(errors="ignore"),
            model_blocks=model_config.num_hidden_layers,
            prefix=self._config.dht_prefix,
            start=settings.blocks.start,
            end=settings.blocks.end,
            dtype=str(settings.dtype).removeprefix("torch."),
            device=settings.device.type,
            cache_tokens=self._sessions.scheduler.ledger.total * limits.PAGE_TOKENS,
        )

    async def _load_and_serve(self, settings: SpanSettings) -> None:
        logger.info("Loading blocks %s in %s on %s", settings.blocks, self._record.dtype, settings.device)
        span = await self._off_loop(lambda: load_span(self._checkpoint, settings))
        throughput = self._config.throughput or await self._off_loop(lambda: decode_throughput(span))
        gc.freeze()  # the libraries' objects live for ever, and a full collection of them would stall a step
        self._worker = Worker(span, self._sessions, self._compute, self._config.stall_timeout)
        self._sessions.unavailable = None
        self._record = replace(self._record, state=ONLINE, throughput=throughput)

        async def go_public() -> None:
            while not await self._announce():
                await asyncio.sleep(1)
            logger.info(
                "Started: blocks %s of %s, as %s, at %.0f tokens/s a block",
                *(settings.blocks, self._checkpoint.name, span.path, throughput),
            )
            await self._keep_surveying()

        await _together(self._worker.run(), go_public())

    async def _announce(self) -> bool:
        now = time.time()
        self._record = replace(
            self._record,
            issued=now,
            expires=now + self._config.record_seconds,
            free_tokens=self._sessions.scheduler.ledger.free * limits.PAGE_TOKENS,
            queue_seconds=self._worker.queue_seconds if self._worker else 0.0,
        )
        if not (stored := await self._node.publish(self._record)):
            logger.warning("No node stored this server's record. Check that this machine's clock is right")
        return stored

    async def _keep_announcing(self) -> None:
        while True:
            await self._announce()
            await asyncio.sleep(self._config.update_period)

    async def _keep_surveying(self) -> None:
        """Measures the links to the servers that a route may visit next, for clients to route by."""
        for survey in itertools.count():
            await asyncio.sleep(doubling(_FIRST_SURVEY_SECONDS, survey, 3 * self._config.update_period))
            own, records = self._record, await self._node.records()
            successors = [
                record
                for record in records
                if record.serves(own.model, own.prefix, time.time()) and record.start <= own.end < record.end
            ]
            successors.sort(key=lambda record: -record.throughput)
            peers = [record.peer for record in successors[: limits.MAX_NEXT_SERVERS]]
            rtts = await asyncio.gather(*map(self._rtt, peers))
            measured = {peer: rtt for peer, rtt in zip(peers, rtts, strict=True) if rtt is not None}
            self._record = replace(self._record, next_rtts=measured)
            if measured.keys() != own.next_rtts.keys():
                await self._announce()

    async def _rtt(self, peer: str) -> float | None:
        try:
            return await self._dialer.rtt(peer)
        except NetworkError:
            return None

    async def _withdraw(self) -> None:
        logger.info("Stopping")
        self._sessions.shut()
        self._record = replace(self._record, state=OFFLINE)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._announce(), _WITHDRAW_SECONDS)
        await self._dialer.close()


async def _together(*jobs: Awaitable[None]) -> None:
    """Runs jobs that never return. The first error ends them all, and is raised as it is."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
