"""Servers that die, freeze, crawl or lie."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
from transformers import LogitsProcessorList

import tepals
from tepals.client.session.hop import Hop
from tepals.net.node import Node
from tests import sabotage
from tests.models import OnToken, assert_close, assert_same, exactly, local_blocks, states, tokens
from tests.swarm import wait_until

PROMPT = tokens(1, 70)


@pytest.fixture
def dials(monkeypatch):
    """The peers that this process opens streams to."""
    peers, open_stream = [], Node.open_stream
    monkeypatch.setattr(Node, "open_stream", lambda node, peer: peers.append(peer) or open_stream(node, peer))
    return peers


@pytest.fixture
def sent(monkeypatch):
    """(first block, position) of each step that this process sends."""
    steps, send = [], Hop.send
    monkeypatch.setattr(
        Hop, "send", lambda hop, chunk, *rest: steps.append((hop.span.start, chunk.position)) or send(hop, chunk, *rest)
    )
    return steps


@pytest.mark.parametrize("block", [0, 4])
def test_a_killed_server_is_replaced_and_never_dialled_again(swarm, llama, local, dials, sent, block):
    swarm.serve(llama, "0:4", "4:8", f"{block}:{block + 4}")
    remote, victims = swarm.client(llama, ban_timeout=0), []

    def strike():
        victims.append(swarm.holder(session, block))
        sent.clear()  # first, as a step is in flight, and its replay may begin before `kill` returns
        victims[0].kill()
        dials.clear()

    with remote.inference_session() as session:
        result = remote.generate(PROMPT, streamer=OnToken(5, strike), **exactly(20))
    assert_same(result, local.generate(PROMPT, **exactly(20)))
    assert {start for start, position in sent if position == 0} == {block}, "only the lost range is replayed"
    remote.remote_blocks.sequence_manager.update()
    assert_same(remote.generate(PROMPT, **exactly(20)), result)
    assert victims[0].id not in dials


def test_a_server_is_killed_just_before_a_step_is_sent(swarm, llama, monkeypatch):
    swarm.serve(llama, "0:4", "4:8", "4:8")
    hidden, send = states(1, 200), Hop.send
    with swarm.client(llama).inference_session() as session:
        session.step(hidden[:, :5])
        victim = swarm.holder(session, 4)
        monkeypatch.setattr(Hop, "send", lambda *args: victim.kill() or send(*args))
        assert_close(session.step(hidden[:, 5:]), local_blocks(llama, hidden)[:, 5:])


def test_beams_of_a_padded_batch_survive_two_losses(swarm, llama, local):
    first, second, *_ = swarm.serve(llama, "0:4", "4:8")
    remote = swarm.client(llama)
    ids, mask = tokens(2, 9), torch.tensor([[0] * 6 + [1] * 3, [1] * 9])
    options = exactly(24, num_beams=3, attention_mask=mask)

    def strike(ids, scores):
        if ids.shape[1] == 14:
            swarm.serve(llama, "3:6", "6:8", "0:3")  # so one span is rebuilt on two servers, one of them in part
            second.kill()
        if ids.shape[1] == 25:
            first.kill()
        return scores

    with remote.inference_session() as session:
        result = remote.generate(ids, logits_processor=LogitsProcessorList([strike]), **options)
        assert [str(span.blocks) for span in session.route] == ["0:3", "3:4", "4:6", "6:8"]
    assert_same(result, local.generate(ids, **options))


def test_a_replacement_is_killed_in_mid_replay(swarm, llama, monkeypatch):
    servers = {server.id: server for server in swarm.serve(llama, "0:4", "0:4", "0:4", "4:8")}
    hidden, send, struck = states(1, 1500), Hop.send, []

    def send_and_strike(hop, chunk, *rest):
        if chunk.position == 640 and not struck:
            struck.append(servers[hop.span.peer_id].kill())
        return send(hop, chunk, *rest)

    with swarm.client(llama).inference_session() as session:
        session.step(hidden[:, :-1])
        swarm.holder(session, 0).kill()
        monkeypatch.setattr(Hop, "send", send_and_strike)
        assert_close(session.step(hidden[:, -1:]), local_blocks(llama, hidden)[:, -1:])
    assert struck


def test_with_no_spare_the_blocks_are_named_and_nothing_is_lost(swarm, llama, caplog):
    _, second = swarm.serve(llama, "0:4", "4:8")
    remote, hidden = swarm.client(llama, route_timeout=2), states(1, 6)
    with remote.inference_session() as session, ThreadPoolExecutor() as pool:
        session.step(hidden[:, :5])
        second.kill()
        with pytest.raises(tepals.NoRouteError, match="blocks 4:8, after waiting 2 s") as raised:
            session.step(hidden[:, 5:])
        assert list(map(str, raised.value.missing)) == ["4:8"]

        caplog.clear()
        remote.config.route_timeout = 90
        waiting = pool.submit(session.step, hidden[:, 5:])
        wait_until(lambda: "blocks 4:8; waiting" in caplog.text, "the warning")
        swarm.serve(llama, "4:8")
        assert_close(waiting.result(), local_blocks(llama, hidden)[:, 5:])


def test_the_same_server_returns_in_time(swarm, llama, local, tmp_path):
    flags = ["--identity_path", tmp_path / "b.key"]
    swarm.serve(llama, "0:4")
    (second,) = swarm.serve(llama, "4:8", flags=flags)

    def restart():
        second.kill()
        swarm.launch(llama, "4:8", *flags, "--update_period", "3")  # its new records expire before its old one

    result = swarm.client(llama).generate(PROMPT, streamer=OnToken(5, restart), **exactly(12))
    assert_same(result, local.generate(PROMPT, **exactly(12)))
    assert swarm.peers[-1].id == second.id


@pytest.mark.parametrize("how", ["frozen", "frozen with its daemon"])
def test_a_frozen_server_is_replaced(swarm, llama, local, how):
    swarm.serve(llama, "0:4", "4:8", "4:8")
    remote, victims = swarm.client(llama), []

    def strike():
        victims.append(swarm.holder(session, 4))
        pid = victims[0].process.pid
        os.kill(-pid if "daemon" in how else pid, signal.SIGSTOP)

    with remote.inference_session() as session:
        result = remote.generate(PROMPT, streamer=OnToken(5, strike), **exactly(12))
        assert swarm.holder(session, 4) is not victims[0]
    assert_same(result, local.generate(PROMPT, **exactly(12)))


def test_a_slow_server_is_not_taken_for_dead(swarm, llama, tmp_path, sent):
    switch, hidden = tmp_path / "slow", states(1, 6)
    swarm.serve(llama, "0:4")
    swarm.serve(llama, "4:8", "4:8", sabotage=partial(sabotage.slow, switch, 8))
    with swarm.client(llama, max_retries=0).inference_session() as session:
        session.step(hidden[:, :5])
        route = session.route
        switch.touch()
        sent.clear()
        assert_close(session.step(hidden[:, 5:]), local_blocks(llama, hidden)[:, 5:])
        assert (session.route, sent) == (route, [(0, 5)])


def test_a_server_whose_worker_hangs_ends_its_sessions(swarm, llama, tmp_path):
    gate, hidden = tmp_path / "gate", states(1, 6)
    (server,) = swarm.serve(llama, "0:8", flags=["--stall_timeout", "3"], sabotage=partial(sabotage.gated, gate))
    with swarm.client(llama, max_retries=0).inference_session() as session:
        session.step(hidden[:, :5])
        gate.touch()
        with pytest.raises(tepals.ServerError, match="no progress for 3 s"):
            session.step(hidden[:, 5:])
        gate.unlink()
        session.sequence_manager.config.max_retries = 10
        assert_close(session.step(hidden[:, 5:]), local_blocks(llama, hidden)[:, 5:])
    assert "Refusing sessions" in server.log


def test_outputs_go_straight_to_the_next_server_unless_told_otherwise(steady, llama, local, sent):
    remote, expected = steady.client(llama), local.generate(PROMPT, **exactly(10))
    assert_same(remote.generate(PROMPT, **exactly(10)), expected)
    assert {start for start, position in sent if position > 70} == {0}
    remote.config.use_server_to_server = False
    assert_same(remote.generate(PROMPT, **exactly(10)), expected)
    assert {start for start, position in sent if position > 70} == {0, 4}


@pytest.mark.parametrize(
    "fault", [sabotage.never_forwards, partial(sabotage.spoils, "step", "nan")], ids=["unreachable", "spoiled"]
)
def test_the_client_carries_a_hop_that_servers_cannot(swarm, llama, local, fault):
    swarm.serve(llama, "0:3", sabotage=fault)
    swarm.serve(llama, "3:6", "6:8")
    assert_same(swarm.client(llama).generate(PROMPT, **exactly(20)), local.generate(PROMPT, **exactly(20)))


@pytest.mark.parametrize("how", ["nan", "shape"])
def test_a_server_that_returns_nonsense_is_banned(swarm, llama, local, how):
    (liar,) = swarm.serve(llama, "0:8", flags=["--throughput", "1e9"], sabotage=partial(sabotage.spoils, "output", how))
    swarm.serve(llama, "0:8", flags=["--throughput", "1"])
    remote = swarm.client(llama)
    assert_same(remote.generate(PROMPT, **exactly(5)), local.generate(PROMPT, **exactly(5)))
    assert remote.remote_blocks.sequence_manager.connection().servers.reputation.is_banned(liar.id)


@pytest.mark.parametrize(
    "fault",
    [partial(sabotage.refuses, fault, "no") for fault in ("invalid", "evicted", "busy")] + [sabotage.never_answers],
    ids=["invalid", "evicted", "busy", "mute"],
)
def test_servers_that_turn_everything_down_do_not_hide_an_honest_one(swarm, llama, local, fault):
    swarm.serve(llama, "0:8", "0:8", flags=["--throughput", "1e9"], sabotage=fault)
    (honest,) = swarm.serve(llama, "0:8", flags=["--throughput", "1"])
    remote = swarm.client(llama, request_timeout=2, max_retries=2)
    with remote.inference_session() as session:
        assert_close(remote(PROMPT).logits, local(PROMPT).logits)
        assert swarm.holder(session, 0) is honest


@pytest.mark.parametrize(("fault", "error"), [("evicted", tepals.ServerError), ("invalid", tepals.InvalidRequestError)])
def test_a_lone_server_that_refuses_is_not_hammered(swarm, llama, sent, fault, error):
    swarm.serve(llama, "0:8", sabotage=partial(sabotage.refuses, fault, "just no"))
    with pytest.raises(error, match="just no"):
        swarm.client(llama, request_timeout=1, max_retries=1)(tokens(1, 2))
    assert len(sent) <= (1 if fault == "invalid" else 6)


def test_retries_are_bounded_and_a_servers_words_stay_text(swarm, llama):
    swarm.serve(llama, "0:8", sabotage=partial(sabotage.refuses, "from the future", "bad\x1b[2J\nnews"))
    with pytest.raises(tepals.ServerError, match="after 3 attempts") as raised:
        swarm.client(llama, max_retries=2)(PROMPT)
    assert str(raised.value).endswith(r"bad\x1b[2J news")


def test_a_client_outlives_its_own_daemon(swarm, llama, local):
    swarm.serve(llama, "0:4", "4:8")
    before = set(psutil.Process().children())
    remote = swarm.client(llama)
    (daemon,) = set(psutil.Process().children()) - before
    result = remote.generate(PROMPT, streamer=OnToken(5, daemon.kill), **exactly(200))
    assert_same(result, local.generate(PROMPT, **exactly(200)))


def test_a_server_outlives_its_own_daemon(swarm, llama, local):
    _, second = swarm.serve(llama, "0:4", "4:8")
    (daemon,) = psutil.Process(second.process.pid).children()
    result = swarm.client(llama).generate(PROMPT, streamer=OnToken(5, daemon.kill), **exactly(200))
    assert_same(result, local.generate(PROMPT, **exactly(200)))
    assert "starting it again" in second.log


def test_a_server_that_overstates_its_speed_loses_the_traffic(swarm, llama, tmp_path):
    (switch := tmp_path / "slow").touch()
    boaster = swarm.launch(llama, "0:8", "--throughput", "1e9", sabotage=partial(sabotage.slow, switch, 1.0))
    modest, used = swarm.launch(llama, "0:8", "--throughput", "50").started(), []
    remote = boaster.started() and swarm.client(llama)
    for _ in range(3):
        with remote.inference_session() as session:
            session.step(states(1, 1)), session.step(states(1, 1))  # the first includes dialling, and is not timed
            used.append(swarm.holder(session, 0))
    assert used == [boaster, modest, modest]
