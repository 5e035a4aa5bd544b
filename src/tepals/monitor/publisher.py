"""Rebuilds the answers whenever the swarm changes, so that a request costs the swarm nothing, and us only a copy."""

import asyncio
import gzip
import logging
import sqlite3
import time
from contextlib import suppress
from dataclasses import dataclass

from tepals.monitor import metrics
from tepals.monitor.commands import Invitation
from tepals.monitor.history import History
from tepals.monitor.report import build_state
from tepals.monitor.schema import Model
from tepals.monitor.sightings import Snapshot
from tepals.monitor.watcher import Watcher

logger = logging.getLogger(__name__)

_REST_SECONDS = 0.5  # between rebuilds, however much changes
_LONGEST_SAMPLE = 3  # periods. After a longer silence we were suspended, and cannot say how the swarm was


@dataclass(frozen=True)
class Edition:
    tag: str
    json: bytes
    gzipped: bytes
    metrics: bytes


class Publisher:
    edition: Edition

    def __init__(self, history: History, invitation: Invitation, period: float) -> None:
        self.history, self._invitation, self._period = history, invitation, period
        self._published_at = time.time()
        self._remembered: list[Model] = []
        self._history_works = True

    async def follow(self, watcher: Watcher) -> None:
        while True:
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(watcher.changed.wait(), self._period - _REST_SECONDS)
            watcher.changed.clear()
            await asyncio.to_thread(self.publish, watcher.snapshot())

    def publish(self, snapshot: Snapshot) -> None:
        now = snapshot.taken_at
        elapsed, self._published_at = now - self._published_at, now
        with suppress(sqlite3.Error):
            self._remembered = self.history.models(now)
        state = build_state(snapshot, self._invitation, self._period, self._remembered)
        try:
            if state.connected:
                self.history.add(state, min(max(elapsed, 0.0), _LONGEST_SAMPLE * self._period))
            state.contributors = self.history.board(state)
            self._history_works = True
        except sqlite3.Error as error:
            if self._history_works:
                logger.warning("History is not being kept: %s", error)
            self._history_works = False
        body = state.model_dump_json().encode()
        self.edition = Edition(f'W/"{now}"', body, gzip.compress(body, 3), metrics.render(state))
