"""Tokens a second against the round trip between peers, with and without drafts; and whether trees would pay."""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.rig import ATTENTIVE, LARGE, MANUAL, SMALL, asked, generate, quiet_swarm, rate, reshape
from tepals.client.speculation.lookahead import speculator_of
from tests.cable import Cables
from tests.models import local_model

QUESTIONS = [
    "Why do ships float?",
    "Write a Python function that counts the vowels in a string.",
    "Plan a day in Kyoto.",
]
RTTS_MS = [0, 25, 50, 100, 200]
HEDGE = 0.15  # a tree branches where the drafter gives its second choice this much


def tree_rate(traces, trip, draft_seconds, branch):
    """Replays real texts. Each miss costs a trip, and a branch of `branch` tokens saves what it got right."""
    seconds = tokens = 0
    for ranks, hedged in traces:
        at = 0
        while at < len(ranks):
            seconds += trip
            while at < len(ranks):
                seconds += draft_seconds * (1 + hedged[at] * max(0, branch - 1))  # a branch's first token is free
                at += 1
                if ranks[at - 1]:
                    if branch and hedged[at - 1] and ranks[at - 1] == 1:
                        at += next((n + 1 for n, rank in enumerate(ranks[at : at + branch - 1]) if rank), branch)
                    break
        tokens += len(ranks)
    return tokens / seconds


def trace(small, text, start):
    """For each new token, its rank among the drafter's choices, and whether a tree would branch there."""
    odds = small(text[:, :-1]).logits[0, start - 1 :].softmax(-1)
    return (odds > odds.gather(1, text[0, start:, None])).sum(1).tolist(), (odds.topk(2).values[:, 1] > HEDGE).tolist()


def plot(rates, path):
    axes = (figure := Figure(figsize=(6.4, 3.6), layout="constrained")).subplots()
    for name, values in rates.items():
        axes.plot(RTTS_MS, values, "o-", label=name)
    trips = torch.linspace(15, RTTS_MS[-1], 100)
    axes.plot(trips, 500 / trips, ":", color="grey", label="a token a trip, if computing were free")
    top = 1.15 * max(map(max, rates.values()))
    axes.set(xlabel="Round trip between any two peers, ms", ylabel="Tokens a second", ylim=(0, top))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="docs/latency.png")
    args, tokenizer, small = parser.parse_args(), AutoTokenizer.from_pretrained(LARGE), local_model(SMALL)
    questions = [asked(tokenizer, question) for question in QUESTIONS]
    rewrite = [asked(tokenizer, f"Copy this text, and correct any spelling mistakes:\n\n{MANUAL[2000:2500]}")]
    trials = {
        "no drafts": (questions[:1], 16, {}),
        "questions, with a draft model": (questions, 48, {"assistant_model": small}),
        "rewriting, with prompt lookup": (rewrite, 64, {"prompt_lookup_num_tokens": 48}),
    }
    with quiet_swarm() as swarm:
        cables, rates = Cables(swarm, 3), {name: [] for name in trials}
        for server in [
            swarm.launch(LARGE, span, *cables.flags(n), *ATTENTIVE) for n, span in enumerate(["0:10", "10:21", "21:32"])
        ]:
            server.started()
        remote = swarm.client(LARGE)
        traces = [trace(small, generate(remote, ids)[0], ids.shape[1]) for ids in questions]
        for rtt in RTTS_MS:
            reshape(remote, cables, rtt=rtt / 1000)
            for name, (prompts, count, options) in trials.items():
                rates[name].append(rate(remote, prompts, count, **options))
            print(f"{rtt:4} ms:", ", ".join(f"{name} {values[-1]:.1f}" for name, values in rates.items()), flush=True)
        seconds = speculator_of(remote.remote_blocks.sequence_manager).drafter_for(small).seconds
    trip = 1 / rates["no drafts"][RTTS_MS.index(100)]
    right = sum(ranks.count(0) for ranks, _ in traces) / sum(len(ranks) for ranks, _ in traces)
    print(f"Drafts are {right:.0%} right, and take {1000 * seconds:.0f} ms. Replayed at 100 ms, by branch length:")
    print(", ".join(f"{branch}: {tree_rate(traces, trip, seconds, branch):.1f}" for branch in (0, 1, 2, 4, 8)))
    plot(rates, args.plot)


if __name__ == "__main__":
    main()
