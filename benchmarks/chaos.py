"""Chats and trains through real processes on loopback, while one thing after another goes wrong.

Every block keeps a holder, so every result must be local transformers'. One server is never harmed, and its memory and
file descriptors are watched beside the client's. Run it as `python -m benchmarks.chaos`, on an idle machine.
"""

import argparse
import os
import signal
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from random import Random

import psutil
import torch

from benchmarks.rig import quiet_swarm
from tepals import ClientConfig
from tests.cable import Cables
from tests.models import exactly, llama_config, local_model, save_random, tokens
from tests.release.versions import Release, Released
from tests.swarm import PATIENCE, record_of, wait_until
from tests.training import gradients

SPANS = ["0:4", "4:8", "0:5", "3:8", "0:8"]  # the last is the one that is never harmed, and is used last of all
BOOTSTRAP = len(SPANS)
FAULTS = ["kill", "freeze", "drain", "partition", "slow link", "dead daemon", "client's daemon", "lost bootstrap"]
HOME_LINK, RELEASED = "0.02 1250000", (1, 2)
MODES = [{}, {"prompt_lookup_num_tokens": 4}, {"num_beams": 2}]
FAULT_SECONDS = 4.5  # longer than a client waits for a heartbeat


class Chaos:
    def __init__(self, swarm, source, seed, released=None):
        """With `released`, which starts peers of the first release, two servers are those, and every link is slow."""
        self.released, self.usual_link = released, HOME_LINK if released else ""
        self.swarm, self.source, self.rng = swarm, source, Random(seed)
        self.cables, self.peers = Cables(swarm, len(SPANS) + 1), {}
        for nth in range(len(SPANS) + 1):
            self.cables.set(nth, self.usual_link)
        swarm.bootstrap = self.start(BOOTSTRAP)
        if released:
            released.address = swarm.address
        for server in [self.start(nth) for nth in range(len(SPANS))]:
            server.started()
        self.remote, local = (
            swarm.client(source, audit_rate=ClientConfig().audit_rate, update_period=3),
            local_model(source),
        )
        system = tokens(1, length := 400 if released else 70, seed=99)
        prompts = [torch.cat([system[:, : length * (nth % 2)], tokens(1, 5 + nth, seed=nth)], 1) for nth in range(6)]
        self.cases = [(ids, exactly(20, **mode)) for ids in prompts for mode in MODES]
        self.answers = [local.generate(ids, **options) for ids, options in self.cases]
        self.gradient = gradients(local, tokens(4, 40))["inputs"]
        self.counts, self.stalls, self.errors = Counter(), defaultdict(float), []
        self.fault, self.route, self.done = "none", [], threading.Event()

    def start(self, nth):
        flags = [*self.cables.flags(nth), "--identity_path", self.swarm.folder / f"{nth}.key"]
        if nth == BOOTSTRAP:
            self.peers[nth] = self.swarm.command("bootstrap", *flags)
            return self.peers[nth]
        flags += ["--attn_cache_tokens", "4096", "--update_period", "2", "--expiration", "20"]
        version = self.released if self.released and nth in RELEASED else self.swarm
        self.peers[nth] = version.launch(self.source, SPANS[nth], *flags, "--throughput", 1 if nth == 4 else 1000)
        return self.peers[nth]

    def chat(self, rng):
        nth, times, chaos = rng.randrange(len(self.cases)), [], self

        class Watch:
            def put(self, _):
                times.append(time.monotonic())
                chaos.route = session.route or chaos.route
                if len(times) > 1:
                    chaos.stalls[chaos.fault] = max(chaos.stalls[chaos.fault], times[-1] - times[-2])

            def end(self):
                pass

        ids, options = self.cases[nth]
        with self.remote.inference_session() as session:
            result = self.remote.generate(ids, streamer=None if "num_beams" in options else Watch(), **options)
        return "generations", torch.equal(result, self.answers[nth]) and not session.wrong_answers

    def train(self, _):
        error = (gradients(self.remote, tokens(4, 40))["inputs"] - self.gradient).norm()
        return "training steps", error < 1e-3 * self.gradient.norm()

    def work(self, job, rng):
        while not self.done.wait(0.1 if job == self.chat else 0.5):
            try:
                kind, right = job(rng)
                self.counts.update([kind] if right else [kind, "wrong"])
            except Exception as error:
                self.counts["failed"] += 1
                self.errors.append(f"during {self.fault}: {error!r}")

    def strike(self, fault):
        """Harms a server that is in use, if there is one, and returns when all is well again."""
        used = [nth for nth in range(4) if self.peers[nth].id in [span.peer_id for span in self.route]]
        nth = BOOTSTRAP if fault == "lost bootstrap" else self.rng.choice(used or range(4))
        peer, self.fault = self.peers[nth], fault
        if fault == "freeze":
            os.killpg(peer.process.pid, signal.SIGSTOP)
            time.sleep(FAULT_SECONDS)
            os.killpg(peer.process.pid, signal.SIGCONT)
        elif fault in ("partition", "slow link"):
            self.cables.set(nth, "cut" if fault == "partition" else "0.1 100000")
            time.sleep(FAULT_SECONDS)
            self.cables.set(nth, self.usual_link)
        elif fault.endswith("daemon"):
            parent = psutil.Process(peer.process.pid if fault == "dead daemon" else None)
            ours = self.remote.remote_blocks.sequence_manager.connection().servers._node.daemon.p2p._child.pid
            (daemon,) = [child for child in parent.children() if fault == "dead daemon" or child.pid == ours]
            daemon.kill()
            time.sleep(2)
        else:
            if fault == "drain":
                peer.signal(signal.SIGTERM)
                peer.process.join(PATIENCE)
            peer.kill()
            if peer in self.swarm.peers:
                peer.process.close()  # or its pipes would count among the client's descriptors
            time.sleep(FAULT_SECONDS if nth == BOOTSTRAP else 1)
            self.start(nth).wait_for(r"/p2p/" if nth == BOOTSTRAP else "Started")
        self.counts[fault] += 1
        before = self.counts["generations"]
        wait_until(lambda: self.counts["generations"] >= before + 6, f"generations after a {fault}")

    @contextmanager
    def busy(self):
        jobs = enumerate([self.chat, self.chat, self.train])
        threads = [threading.Thread(target=self.work, args=(job, Random(nth)), daemon=True) for nth, job in jobs]
        for thread in threads:
            thread.start()
        try:
            wait_until(lambda: self.counts["generations"], "a first generation")
            yield
        finally:
            self.done.set()
            for thread in threads:
                thread.join(PATIENCE)
                self.counts["hung"] += thread.is_alive()

    def wait_for_free_pages(self):
        def is_free(nth):
            record = record_of(self.remote, self.peers[nth])
            return (
                record and record.issued > since and (record.sessions, record.free_tokens) == (0, record.cache_tokens)
            )

        since = time.time()
        wait_until(lambda: all(map(is_free, range(len(SPANS)))), "every page to be free")

    def usage(self):
        processes = psutil.Process(), psutil.Process(self.peers[4].process.pid)
        return "  ".join(f"{each.memory_info().rss >> 20:7} MiB {each.num_fds():4} fds" for each in processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=20, help="the least that it lasts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--homes", action="store_true", help="slow links, longer prompts, and two released servers")
    args = parser.parse_args()
    with quiet_swarm() as swarm, ExitStack() as running:
        released = None
        if args.homes:
            release = running.enter_context(Release(swarm.folder / "release").running())
            released = Released(swarm.folder, release)
            running.callback(lambda: [peer.kill() for peer in released.peers])
        chaos = Chaos(swarm, save_random(swarm.folder / "model", llama_config()), args.seed, released)
        began = time.monotonic()
        print(f"{'minute':6}{'generations':>13}{'the client':>22}{'the unharmed server':>22}")
        with chaos.busy():
            while (time.monotonic() - began) / 60 < args.minutes or chaos.counts["generations"] < args.generations:
                for fault in chaos.rng.sample(FAULTS, len(FAULTS)):
                    chaos.strike(fault)
                print(
                    f"{(time.monotonic() - began) / 60:6.1f}{chaos.counts['generations']:13}  {chaos.usage()}",
                    flush=True,
                )
        chaos.wait_for_free_pages()
    print(
        ", ".join(
            f"{chaos.counts[name]} {name}" for name in ["generations", "training steps", "wrong", "hung", "failed"]
        )
    )
    print("Every page is free", *chaos.errors, sep="\n")
    for fault in FAULTS:
        print(f"{fault:16}{chaos.counts[fault]:4} times, longest stall {chaos.stalls[fault]:.2f} s")


if __name__ == "__main__":
    main()
