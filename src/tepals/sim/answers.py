"""Summarises a simulation, and searches for the number of servers that a model needs."""

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from tepals.sim.swarm import Sample, Simulation
from tepals.sim.world import World

MOST_SERVERS = 2048  # that a search tries
_WARM_UP = 0.1  # the fraction of a run that is left out, as the first downloads are under way


class Summary(NamedTuple):
    availability: float
    online: float
    speed: float  # these three are medians, over the times at which the model worked
    capacity: float
    balance: float  # the capacity, as a fraction of its bound
    moves: int


def summarize(samples: Sequence[Sample]) -> Summary:
    counted = samples[int(_WARM_UP * len(samples)) :]
    working = [sample for sample in counted if sample.capacity]
    return Summary(
        availability=len(working) / len(counted),
        online=statistics.mean(sample.online for sample in counted),
        speed=statistics.median([sample.speed for sample in working if sample.speed] or [0]),
        capacity=statistics.median([sample.capacity for sample in working] or [0]),
        balance=statistics.median([sample.capacity / sample.bound for sample in working] or [0]),
        moves=sum(sample.moves for sample in counted),
    )


def servers_needed(world: World, kind: str, availability: float) -> tuple[int, Summary] | None:
    """About the fewest volunteers of one kind that keep the model working for that fraction of the time."""
    if not (length := world.span_length(kind)):
        return None

    def is_enough(count: int) -> bool:
        """Simulates `count` volunteers, and stops early once the outages are too long."""
        simulation = Simulation(replace(world, servers={kind: count}))
        skipped = int(_WARM_UP * world.ticks)
        outages = (not simulation.tick().capacity and tick >= skipped for tick in range(world.ticks))
        return all(lost <= (1 - availability) * (world.ticks - skipped) for lost in accumulate(outages))

    low = high = -(-world.model_blocks // length)
    while high <= MOST_SERVERS and not is_enough(high):
        low, high = high + 1, high + 1 + high // 2
    if high > MOST_SERVERS:
        return None
    count = low + bisect_left(range(low, high), True, key=is_enough)
    return count, summarize(list(Simulation(replace(world, servers={kind: count})).run()))
