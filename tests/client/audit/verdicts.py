"""An audit's verdict on spans in this process, without a swarm."""

import torch

from tepals.client.audit.audit import unexplained
from tepals.client.audit.nudge import nudges
from tepals.core.audit import Tally
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.loading import load_span
from tepals.model.settings import SpanSettings
from tepals.model.states.inputs import Inputs


def load(source, blocks, dtype="float32", **settings):
    how = {"blocks": blocks, "devices": (torch.device("cpu"),), "dtype": getattr(torch, dtype)}
    return load_span(Checkpoint(source), SpanSettings(**how, **settings))


def run(span, hidden, blocks=None):
    """A prefill of every row."""
    width = pages_for(hidden.shape[1])
    table = [list(range(row * width, (row + 1) * width)) for row in range(len(hidden))]
    return span.run([Segment(Inputs(hidden), 0, table)], blocks or span.settings.blocks)[0]


def tally_against_float32(precision, has_experts):
    return Tally.between({precision, "float32"}, {"float32"}, has_experts)


def tokens_until_accused(apart, precision, has_experts):
    """For each row of distances from a float32 witness, how many of them make a disagreement, or None."""
    counts = []
    for row in apart.tolist():
        tally = tally_against_float32(precision, has_experts)
        counts.append(next((n for n, each in enumerate(row, 1) if tally.add(n, each) or tally.disagrees), None))
    return counts


def nudged_outputs(witness, hidden, precision):
    """What a float32 span gives after each nudge of an audit of a server that declares `precision`."""
    return [run(witness, nudge(hidden)) for nudge in nudges(tally_against_float32(precision, True).tolerance)]


def verdicts(hidden, claimed, reference, nudged, precision, first=0):
    """`tokens_until_accused` on a mixture of experts, if only the outputs from position `first` on are seen."""
    return tokens_until_accused(unexplained(hidden, claimed[:, first:], reference, *nudged), precision, True)
