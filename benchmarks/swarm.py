"""Times a swarm on this machine against the same model in plain transformers. Run it on an idle machine.

Three servers, two spares and a bootstrap node: float32, one thread a process, on loopback.
"""

import argparse
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from transformers import AutoModelForCausalLM

from tepals import AutoDistributedModelForCausalLM
from tepals.cli.demo import DEFAULT_MODEL
from tepals.cli.local_swarm import LocalSwarm
from tepals.core.blocks import Blocks
from tepals.model.checkpoint.checkpoint import Checkpoint

# multiprocessing imports this module in each server too, where the test rig would distort the memory figure.
if __name__ != "__mp_main__":
    from benchmarks.rig import generate

NEW_TOKENS, LONG_PROMPT, CROWD, CROWD_STEPS, REPEATS = 48, 512, 16, 24, 5


def prompt(length, seed=0):
    return torch.randint(100, 40_000, (1, length), generator=torch.Generator().manual_seed(seed))


def decode(model, _):
    return 1 / statistics.mean(generate(model, prompt(24))[1][1:])


def first_token(model, seed):
    return generate(model, prompt(LONG_PROMPT, seed), 1)[1][0]


def crowd(model, _, size=CROWD):
    hidden = torch.randn(CROWD_STEPS, 1, 1, model.config.hidden_size)
    together = threading.Barrier(size)

    def converse(_):
        together.wait()
        with model.inference_session() as session:
            for step in hidden:
                session.step(step)

    began = time.perf_counter()
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(converse, range(size)))
    return size * CROWD_STEPS / (time.perf_counter() - began)


def seen_speed(blocks):
    """What a client sees of one server, when its steps are as far apart as on a route."""
    hidden, seconds = torch.randn(NEW_TOKENS, 1, 1, blocks.config.hidden_size), []
    with blocks.inference_session() as session:
        for step in hidden:
            time.sleep(0.03)
            began = time.perf_counter()
            session.step(step)
            seconds.append(time.perf_counter() - began)
    return 1 / statistics.median(seconds)


def medians(trial, *models):
    """The models take turns, so that a slow moment of the machine touches them all."""
    rounds = [[trial(model, seed) for model in models] for seed in range(REPEATS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def stall(model, servers, block, number, expected):
    """The longest wait for a token, when the server that runs `block` is sent a signal halfway."""

    def strike():
        (span,) = [span for span in session.route if block in span.blocks.indices]
        servers[span.peer_id].signal(number)

    with model.inference_session() as session:
        tokens, gaps = generate(model, prompt(24), halfway=strike)
    return f"{max(gaps):.2f} s, {'same' if torch.equal(tokens, expected) else 'DIFFERENT'} tokens"


def memory_mib(child):
    process = psutil.Process(child.pid)
    return sum(member.memory_full_info().pss for member in [process, *process.children()]) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--kernels", choices=["auto", "plain"], default="auto")
    args = parser.parse_args()

    local = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    expected, _ = generate(local, prompt(24))
    spans = Blocks(0, local.config.num_hidden_layers).split(3)
    with LocalSwarm() as swarm:
        address, folder = swarm.start_bootstrap(), str(Checkpoint(args.model).folder)
        flags = ["--torch_dtype", "float32", "--device", "cpu", "--kernels", args.kernels, "--throughput", "eval"]
        servers = {}
        # One at a time, so that each measures itself on an idle machine. The first two spans get spares.
        for span in [*spans, *spans[:2]]:
            child = swarm.start_server(folder, span, *flags)
            print(child.wait_for(r"Started: (.*)"))
            servers[child.wait_for(r"/p2p/(\w+)")] = child
        remote = AutoDistributedModelForCausalLM.from_pretrained(
            folder, initial_peers=[address], kernels=args.kernels, audit_rate=0
        )
        print(f"\n{'':28}{'swarm':>8}{'local':>8}")
        remote.config.allowed_servers = list(servers)[:3]
        for name, trial in ("decode, tokens/s", decode), (f"first token of {LONG_PROMPT}, s", first_token):
            ours, theirs = medians(trial, remote, local)
            print(f"{name:28}{ours:8.2f}{theirs:8.2f}   x{ours / theirs:.2f}")
        announced = float(next(iter(servers.values())).wait_for(r"at (\d+) tokens/s a block")) / len(spans[0])
        seen = seen_speed(remote.transformer.h[: spans[0].end])
        print(f"{'one span, tokens/s':28}{seen:8.2f}   announced x{announced / seen:.2f}")
        print(f"{f'{CROWD} sessions, tokens/s':28}{medians(crowd, remote)[0]:8.2f}")
        print(f"{'a server, MiB':28}{memory_mib(next(iter(servers.values()))):8.0f}")
        remote.config.allowed_servers = None
        print(f"{'stall after a kill':30}{stall(remote, servers, spans[1].start, signal.SIGKILL, expected)}")
        print(f"{'stall after a freeze':30}{stall(remote, servers, spans[0].start, signal.SIGSTOP, expected)}")


if __name__ == "__main__":
    main()
