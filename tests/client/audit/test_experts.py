"""Audits of a mixture of experts, where rounding sends some tokens to other experts."""

from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3MoeConfig

from tepals.client.audit.nudge import NudgedWitness
from tepals.client.audit.witness import compute_here
from tepals.client.session.replay_log import Chunk
from tepals.core.blocks import Blocks
from tepals.core.errors import NoRouteError
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.states.inputs import Inputs
from tests import sabotage
from tests.client.audit.verdicts import load, nudged_outputs, run, verdicts
from tests.models import HIDDEN, LIMIT, VOCAB, assert_close, local_blocks, local_model, save_random, tokens
from tests.swarm import wait_until

BLOCKS = Blocks(0, 6)
ROWS, LENGTH = 12, 48


def save_mixture(folder, seed=0, chosen=2):
    """Each token has two experts of eight, and large weights, so that a change of expert is as large as a lie."""
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": chosen, "norm_topk_prob": True}
    others = {"num_hidden_layers": len(BLOCKS), "max_position_embeddings": LIMIT, "initializer_range": 0.12}
    return save_random(folder, Qwen3MoeConfig(vocab_size=VOCAB, head_dim=16, **sizes, **experts, **others), seed)


def span_of(source, dtype="float32"):
    return load(source, BLOCKS, dtype, cache_tokens=ROWS * LENGTH, tuned=False)


def embedded(source, ids):
    return local_model(source).get_input_embeddings()(ids)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def witness(mixture):
    """A float32 span and its outputs for some sessions, two of which repeat one token."""
    ids, span = tokens(ROWS, LENGTH), span_of(mixture)
    ids[:2] = ids[:2, :1]
    hidden = embedded(mixture, ids)
    return SimpleNamespace(
        span=span, hidden=hidden, outputs=run(span, hidden), nudged=cache(partial(nudged_outputs, span, hidden))
    )


def test_ties_that_distances_alone_take_for_lies_are_explained_by_nudges(mixture, witness):
    judge = partial(verdicts, witness.hidden, run(span_of(mixture, "bfloat16"), witness.hidden), witness.outputs)
    assert any(judge([], "bfloat16"))
    assert not any(judge(witness.nudged("bfloat16"), "bfloat16"))


def test_an_exact_tie_between_two_float32_servers_is_explained(witness):
    """Bisection between two tokens finds a pair of inputs that differ in the last bits, and go to other experts."""
    low, high = witness.hidden[2:3, :16].clone(), witness.hidden[2:3, :16].clone()
    high[0, 0] = witness.hidden[3, 0]

    def gap(a, b):
        return (run(witness.span, a[:, :1]) - run(witness.span, b[:, :1])).norm()

    for _ in range(18):
        middle = (low + high) / 2
        low, high = (low, middle) if gap(low, middle) > gap(middle, high) else (middle, high)
    torch.testing.assert_close(low, high, atol=1e-5, rtol=0)
    judge = partial(verdicts, low, run(witness.span, high), run(witness.span, low))
    assert judge([], "float32") != [None]
    assert judge(nudged_outputs(witness.span, low, "float32"), "float32") == [None]


def test_the_client_computes_each_chunk_as_it_was_asked_across_rewinds_and_reorderings(mixture):
    hidden = embedded(mixture, tokens(2, 9))
    steps = [
        (0, hidden[:, :4], None),
        (4, hidden[:, 4:6], None),
        (5, hidden[:, 6:7], None),
        (6, hidden[:, 7:8], (1, 0)),
    ]
    chunks = [Chunk(at, Inputs(part), {0: part}, order) for at, part, order in [*steps, (7, hidden[:, 8:], None)]]
    rewound = hidden[:, [0, 1, 2, 3, 4, 6]]
    sessions = hidden[:, :6], rewound, torch.cat([rewound.flip(0), hidden[:, 7:]], 1)
    expected = [local_blocks(mixture, each, 0, 1)[:, start:] for each, start in zip(sessions, (0, 5, 6), strict=True)]
    outputs = compute_here(Checkpoint(mixture), Blocks(0, 1), None, chunks, len(chunks)).outputs
    assert_close(torch.cat(outputs, 1), torch.cat(expected, 1))


LIES = {
    "a block skipped": lambda witness, _: run(witness.span, witness.hidden, Blocks(0, BLOCKS.end - 1)),
    "other weights": lambda witness, folder: run(span_of(save_mixture(folder, seed=1)), witness.hidden),
    "an expert dropped": lambda witness, folder: run(span_of(save_mixture(folder, chosen=1)), witness.hidden),
    "noise": lambda witness, _: witness.outputs * (1 + 0.03 * tokens(ROWS, LENGTH, HIDDEN).remainder(2).mul(2).sub(1)),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_liar_is_caught_within_a_few_tokens_of_a_prompt_or_of_decoding(witness, tmp_path, lie):
    judge = partial(verdicts, witness.hidden, LIES[lie](witness, tmp_path), witness.outputs)
    # 3% of noise is within bfloat16's tolerance, and in the odd session within what a tie does.
    bounds, escapes = ({"float32": 5}, 1) if lie == "noise" else ({"float32": 5, "bfloat16": 12}, 0)
    for precision, bound in bounds.items():
        for first in 0, LENGTH - 12:
            counts = judge(witness.nudged(precision), precision, first)
            assert sum(count is None or count > bound for count in counts) <= escapes, (precision, first, counts)


@pytest.fixture(scope="module")
def holders(shared, mixture, tmp_path_factory):
    """Routes prefer the float32 holder, which lies while `switch` says so. Three bfloat16 holders can audit it."""
    switch = tmp_path_factory.mktemp("holders") / "how"
    exact = shared.launch(mixture, "0:6", "--throughput", "1e9", sabotage=partial(sabotage.computes_wrongly, switch))
    coarse = shared.serve(mixture, "0:6", "0:6", "0:6", flags=["--torch_dtype", "bfloat16", "--throughput", "1"])
    return SimpleNamespace(switch=switch, exact=exact.started(), coarse=coarse)


@pytest.fixture
def client(shared, holders, mixture):
    def connect(how, **options):
        holders.switch.write_text(how)
        remote = shared.client(mixture, **options)
        return remote, remote.remote_blocks.sequence_manager.connection().servers

    yield connect
    shared.managers.pop().shutdown()


def suspects(servers, holders):
    peers = [server.id for server in (holders.exact, *holders.coarse)]
    return [peer for peer in peers if servers.reputation.is_wrong(peer) or servers.reputation.is_disputed(peer, BLOCKS)]


@pytest.mark.parametrize("settles_here", [False, True])
def test_a_server_that_lies_only_in_decode_steps_is_banned_and_no_other(client, holders, mixture, settles_here):
    allowed = [holders.exact.id, holders.coarse[0].id] if settles_here else None
    remote, servers = client("", audit_rate=1, audit_download=settles_here, allowed_servers=allowed)
    hidden = embedded(mixture, tokens(1, 20))
    with remote.inference_session() as session:
        session.step(hidden[:, :8])
        holders.switch.write_text("skip")
        for step in hidden[:, 8:].split(1, 1):
            session.step(step)
        wait_until(lambda: session.wrong_answers, "the verdict")
    assert [(each.span.peer_id, each.banned) for each in session.wrong_answers] == [(holders.exact.id, True)]
    assert suspects(servers, holders) == [holders.exact.id]


def test_a_strict_session_outlives_a_witness_that_leaves_before_it_is_nudged(client, holders, mixture, monkeypatch):
    remote, servers = client("", strict_audit=True)
    failures, catch_up = [NoRouteError("It has left", [BLOCKS])], NudgedWitness.catch_up

    async def fails_once(*args):
        if failures:
            raise failures.pop()
        return await catch_up(*args)

    monkeypatch.setattr(NudgedWitness, "catch_up", fails_once)
    hidden = embedded(mixture, tokens(ROWS, LENGTH))
    assert_close(remote.remote_blocks(hidden), local_blocks(mixture, hidden))
    assert not failures and not suspects(servers, holders)


def test_no_honest_server_is_accused_over_a_long_prompt_though_one_is_killed(client, holders, mixture, monkeypatch):
    remote, servers = client("", audit_rate=1)
    nudged, catch_up = [], NudgedWitness.catch_up
    monkeypatch.setattr(NudgedWitness, "catch_up", lambda *args: nudged.append(args[0]) or catch_up(*args))
    hidden = embedded(mixture, tokens(1, 1001))
    with remote.inference_session() as session:
        session.step(hidden[:, :1000])
        holders.coarse[0].kill()
        session.step(hidden[:, 1000:])
        wait_until(lambda: nudged, "a tie to be examined")
    wait_until(lambda: not servers._tasks, "audits to end")
    assert not suspects(servers, holders) and not session.wrong_answers
