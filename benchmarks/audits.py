"""How far honest precisions lie apart, whether they are ever accused, and how soon a wrong server is caught."""

import argparse
import itertools
import logging
import statistics
from functools import partial
from random import Random

import torch
from transformers import AutoTokenizer

import tepals
from benchmarks.rig import MANUAL, SMALL, quiet_swarm
from tepals.client.audit.audit import distances
from tepals.client.audit.witness import Witness
from tepals.core.audit import tolerance
from tepals.core.blocks import Blocks
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.loading import load_span
from tepals.model.settings import SpanSettings
from tepals.model.states.inputs import Inputs
from tests import sabotage
from tests.models import llama_config, local_model, save_random, states
from tests.swarm import wait_until

PRECISIONS = {
    "float32": ("float32", "none"),
    "float16": ("float16", "none"),
    "bfloat16": ("bfloat16", "none"),
    "int8": ("float32", "int8"),
    "nf4": ("float32", "nf4"),
}
SPANS = [Blocks(0, 10), Blocks(10, 20), Blocks(20, 30), Blocks(15, 16), Blocks(0, 30)]


def real_states(start, length):
    """What enters each block."""
    ids = AutoTokenizer.from_pretrained(SMALL)(MANUAL[start : start + 10 * length], return_tensors="pt").input_ids
    return local_model(SMALL).model(ids[:, :length], output_hidden_states=True).hidden_states


def tolerances():
    entering, table, outputs = real_states(0, 128), [list(range(pages_for(128)))], {}
    for name, (dtype, quant_type) in PRECISIONS.items():
        how = {"devices": (torch.device("cpu"),), "dtype": getattr(torch, dtype), "quant_type": quant_type}
        span = load_span(Checkpoint(SMALL), SpanSettings(blocks=Blocks(0, 30), cache_tokens=128, **how))
        outputs[name] = [span.run([Segment(Inputs(entering[each.start]), 0, table)], each)[0] for each in SPANS]
        if name == "float32":
            short = [Blocks(each.start, each.end - 1) for each in SPANS[:3]]
            outputs["a block skipped"] = [
                span.run([Segment(Inputs(entering[each.start]), 0, table)], each)[0] for each in short
            ]
            outputs["transformers"] = [entering[each.end] for each in SPANS[:2]]
    print(f"The median and the largest distance, on blocks {', '.join(map(str, SPANS))}")
    for a, b in [("float32", "transformers"), *itertools.combinations(PRECISIONS, 2), ("float32", "a block skipped")]:
        apart = [
            distances(entering[each.start], *pair) for each, *pair in zip(SPANS, outputs[a], outputs[b], strict=False)
        ]
        allowed = tolerance([a]) + tolerance([b if b in PRECISIONS else a])
        print(
            f"{a:9}{b:16}allowed {allowed:<7.3g}", "  ".join(f"{each.median():.2g}/{each.max():.2g}" for each in apart)
        )


def honest(audits=1000):
    """With only two servers, any disagreement raises. That is a harder test than not being banned."""
    names, rng, alarms = ["float32", "bfloat16", "int8", "nf4"], Random(0), 0
    texts = [real_states(3000 * nth, 12) for nth in range(12)]
    with quiet_swarm() as swarm:
        flags = {name: ("--torch_dtype", PRECISIONS[name][0], "--quant_type", PRECISIONS[name][1]) for name in names}
        servers = [swarm.launch(SMALL, "20:30", *flags[name]) for name in names]
        peers = [server.started().id for server in servers]
        remote = swarm.client(SMALL, strict_audit=True)
        for _ in range(audits):
            remote.config.allowed_servers, start = rng.sample(peers, 2), rng.randrange(20, 30)
            try:
                remote.transformer.h[start : rng.randint(start + 1, 30)](rng.choice(texts)[start])
            except tepals.DisputeError:
                alarms += 1
    print(f"{alarms} disagreements in {audits} audits among {', '.join(names)}")


def liars(clients=20):
    ask, asked = Witness.ask, []
    Witness.ask = lambda witness, chunks: asked.append(len(chunks)) or ask(witness, chunks)
    with quiet_swarm() as swarm:
        source, other = (save_random(swarm.folder / str(seed), llama_config(), seed) for seed in (0, 1))
        switch, fast = swarm.folder / "how", ("--throughput", "1e9")
        tamperer = swarm.launch(source, "0:8", *fast, sabotage=partial(sabotage.computes_wrongly, switch)).started()
        impostor = swarm.launch(source, "0:8", *fast, sabotage=partial(sabotage.runs_other_weights, other)).started()
        others = [server.id for server in swarm.serve(source, "0:8", "0:8", flags=["--throughput", "1"])]
        remote = swarm.client(source, audit_rate=tepals.ClientConfig().audit_rate)
        manager = remote.remote_blocks.sequence_manager

        def request():
            remote.transformer.h(states(1, 8))
            wait_until(lambda: not manager.connection().servers._tasks, "audits to end")

        def is_caught(liar):
            return manager.connection().servers.reputation.is_wrong(liar.id)

        for how, liar in ("skip", tamperer), ("noise", tamperer), ("other weights", impostor):
            switch.write_text(how)
            remote.config.allowed_servers, counts = [liar.id, *others], []
            for _ in range(clients):
                manager.shutdown()  # it forgets all that it has learnt
                counts.append(next((n for n in range(1, 200) if request() or is_caught(liar)), 200))
            print(f"{how}: {clients} clients needed {statistics.median(counts):g} requests, at most {max(counts)}")
        remote.config.allowed_servers = others
        asked.clear()
        for _ in range(2000):
            remote.transformer.h(states(1, 8))
        print(f"Among honest servers, audits added {sum(asked) / 2000:.1%} to the work")


TRIALS = {trial.__name__: trial for trial in (tolerances, honest, liars)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    logging.getLogger("tepals").setLevel(logging.ERROR)
    with torch.no_grad():
        for name in parser.parse_args().trials:
            TRIALS[name]()
