"""What things cost on a fast network: a token, a long context, a crowd, a second turn, bytes, drafts, and training."""

import argparse
import re
import statistics
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.rig import MANUAL, SMALL, asked, generate, quiet_swarm, rate
from benchmarks.swarm import crowd, prompt
from tepals.core.blocks import Blocks
from tepals.core.tensors import COMPRESSIONS
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.states.compression import compress
from tests.cable import Cables


def peak_mib(pid):
    """Since the last call."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak


def thread_ms(pid):
    """The processor time of a process's first thread, and of the others."""
    spent = {
        int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e6
        for task in Path(f"/proc/{pid}/task").iterdir()
    }
    return torch.tensor([spent.pop(pid), sum(spent.values())], dtype=torch.float64)


def token(rig):
    ours = [child.pid for child in psutil.Process().children() if child.name().startswith("p2pd")]
    daemons = [*ours, *(psutil.Process(pid).children()[0].pid for pid in rig.pids)]
    head, hidden, steps = rig.remote.lm_head, torch.randn(1, rig.remote.config.hidden_size), 100

    def spent():
        return torch.cat(
            [sum(map(thread_ms, rig.pids)), thread_ms(psutil.Process().pid), sum(map(thread_ms, daemons)).sum()[None]]
        )

    with rig.remote.inference_session():
        generate(rig.remote, prompt(24), 2)
        before, gaps = spent(), generate(rig.remote, None, steps)[1]
        loops, blocks, client, client_loop, libp2p = ((spent() - before) / steps).tolist()
    head_ms = 1000 * statistics.median(timed(head, hidden) for _ in range(20))
    print(f"A token takes {1000 * statistics.mean(gaps):.1f} ms. Processor time, which partly overlaps, in ms:")
    print(f"  blocks {blocks:.1f}, head {head_ms:.1f}, the rest of generate {client - head_ms:.1f},")
    print(f"  servers' loops {loops:.1f}, the client's loop {client_loop:.1f}, libp2p {libp2p:.1f}")


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def growth(rig):
    for length in 200, 2000:
        peak_mib(rig.pids[0])
        ids, gaps = generate(rig.remote, prompt(length, length), 24)
        print(
            f"{length} tokens: the first after {gaps[0]:.2f} s, then {1000 * statistics.mean(gaps[1:]):.0f} ms each;",
            end=" ",
        )
        print(f"a server peaks at {peak_mib(rig.pids[0])} MiB")
    warm = generate(rig.remote, torch.cat([ids, prompt(20)], 1), 1)[1][0]
    print(f"A second turn of 20 tokens starts after {warm:.2f} s: {gaps[0] / warm:.0f} times sooner than the first")
    for size in 4, 40:
        print(
            f"{size} sessions: {crowd(rig.remote, 0, size):.0f} tokens/s; a server peaks at {peak_mib(rig.pids[0])} MiB"
        )


def drafts(rig):
    """The worst cases: a text that repeats little, and a drafter with random weights."""
    config = rig.remote.config.__class__.from_pretrained(rig.model, num_hidden_layers=4)
    useless, ids = (
        AutoModelForCausalLM.from_config(config, dtype=torch.float32),
        asked(rig.tokenizer, "Tell me a story."),
    )
    ways = {
        "none": {},
        "prompt lookup": {"prompt_lookup_num_tokens": 48},
        "a useless model": {"assistant_model": useless},
    }
    rounds = [[rate(rig.remote, [ids], 64, **options) for options in ways.values()] for _ in range(7)]
    for nth, name in list(enumerate(ways))[1:]:
        print(f"With {name}: {statistics.median(each[nth] / each[0] for each in rounds):.2f} times the speed")


def compression(rig):
    ids, exact = rig.tokenizer(MANUAL[:4000], return_tensors="pt").input_ids[:, :512], None
    for name in None, *COMPRESSIONS:
        rig.remote.config.update({"compression": name, "prefix_cache": False})
        scores = rig.remote(ids).logits[0].log_softmax(-1)
        exact = scores if name is None else exact
        size = sum(len(raw.data) for raw in compress(torch.randn(1, 1, rig.remote.config.hidden_size), name).values())
        divergence, same = (
            (exact.exp() * (exact - scores)).sum(1).mean(),
            (scores.argmax(1) == exact.argmax(1)).float().mean(),
        )
        rig.cables.shape(bytes_a_second=20e6 / 8)
        time.sleep(0.2)
        first = statistics.median(generate(rig.remote, ids, 1)[1][0] for _ in range(3))
        rig.cables.shape()
        print(
            f"{name or 'none':9}{size:5} bytes a token, first of 512 at 20 Mbit/s {first:.2f} s, "
            f"KL {divergence:.1e}, same choice {same:.1%}"
        )
    rig.remote.config.update({"compression": None, "prefix_cache": True})


def training(rig):
    tuned = rig.swarm.client(rig.model, tuning_mode="ptune", pre_seq_len=8)
    for rows in 4, 4, 40, 400:  # the first warms up
        ids = torch.randint(100, 40_000, (rows, 64))
        peak_mib(rig.pids[0])
        with torch.enable_grad():
            seconds = timed(lambda ids: tuned(input_ids=ids, labels=ids).loss.backward(), ids)
        print(f"Training on {rows} x 64 tokens: {seconds:.1f} s; a server peaks at {peak_mib(rig.pids[0])} MiB")


TRIALS = {trial.__name__: trial for trial in (token, growth, drafts, compression, training)}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--quant_type", default="none")
    rig = parser.parse_args()
    thirds = Blocks(0, Checkpoint(rig.model).config().num_hidden_layers).split(3)
    usual = "--max_memory", "1800MiB", "--quant_type", rig.quant_type
    with quiet_swarm() as rig.swarm:
        rig.cables, rig.tokenizer = Cables(rig.swarm, 3), AutoTokenizer.from_pretrained(rig.model)
        for name in rig.trials:  # each gets new servers, since memory that was once used stays
            flags = [rig.cables.flags(n) if name == "compression" else [] for n in range(3)]
            spans = zip(map(str, thirds), flags, strict=True)
            servers = [rig.swarm.launch(rig.model, span, *usual, *own) for span, own in spans]
            rig.pids = [server.started().process.pid for server in servers]
            rig.remote = rig.swarm.client(rig.model, allowed_servers=[server.id for server in servers])
            TRIALS[name](rig)
            rig.remote.remote_blocks.sequence_manager.shutdown()
            for server in servers:
                server.kill()


if __name__ == "__main__":
    main()
