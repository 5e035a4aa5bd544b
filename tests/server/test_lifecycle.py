"""Servers that choose, move, drain, restart and rejoin."""

import re
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import tepals
from tepals.core.blocks import Blocks
from tests import sabotage
from tests.models import OnToken, assert_close, assert_same, exactly, tokens
from tests.needs import need_program
from tests.swarm import free_port, record_of, wait_until

pytestmark = pytest.mark.slow

PROMPT = tokens(1, 8)
RESTLESS = ["--mean_balance_check_period", "0.5", "--update_period", "1", "--expiration", "5"]


def span_of(server):
    return Blocks(*map(int, re.findall(r"Started: blocks (\d+):(\d+)", server.log)[-1]))


def assert_exact(remote, local):
    assert_close(remote(PROMPT).logits, local(PROMPT).logits)


def test_with_no_flags_a_server_takes_as_many_blocks_as_fit(swarm, llama, local):
    (server,) = swarm.serve(
        llama, None, flags=["--public_name", "Ada's desk", "--num_handlers", "8", "--throughput", "auto"]
    )
    remote = swarm.client(llama)
    assert_exact(remote, local)
    server.wait_for(r"Blocks: 0:8 of 8, serving; Sessions: .*; Served: 8 tokens")
    assert record_of(remote, server).public_name == "Ada's desk" and "--num_handlers does nothing" in server.log


def test_a_measurement_is_kept_until_it_is_asked_for_again_and_the_uplink_is_probed(swarm, gpt2):
    def speeds(server):
        return server.wait_for(r"it decodes (.*)\n")[1]

    rehearsal = swarm.command(
        "serve", gpt2, "--block_indices", "0:7", "--torch_dtype", "float32", "--throughput", "dry_run"
    )
    assert rehearsal.exit_code() == 0 and "Listening" not in rehearsal.log
    (kept,) = swarm.serve(gpt2, "0:7", flags=["--throughput", "auto"])
    (fresh,) = swarm.serve(gpt2, "1:8", flags=["--throughput", "eval"])
    assert speeds(rehearsal) == speeds(kept) != speeds(fresh)
    remote = swarm.client(gpt2)
    wait_until(lambda: record_of(remote, fresh).network_throughput > 0, "the uplink to be announced")


@pytest.mark.parametrize(("count", "length"), [(4, 2), (3, 3)], ids=["even", "uneven"])
def test_servers_that_start_together_cover_the_model(swarm, llama, local, count, length):
    servers = swarm.serve(llama, *[None] * count, flags=["--num_blocks", length])
    assert Blocks(0, 8).gaps(map(span_of, servers)) == []
    assert_exact(swarm.client(llama), local)


def test_a_redundant_server_closes_a_gap_and_then_the_swarm_stays_still(swarm, llama, local):
    flags = [*RESTLESS, "--throughput", "100"]
    (sole,) = swarm.serve(llama, "4:8", flags=[*RESTLESS, "--throughput", "1000"])
    movers = swarm.serve(llama, None, None, flags=[*flags, "--num_blocks", "4"])
    assert list(map(span_of, movers)) == [Blocks(0, 4)] * 2
    remote = swarm.client(llama)
    result = remote.generate(PROMPT, streamer=OnToken(5, sole.kill), **exactly(12))
    assert_same(result, local.generate(PROMPT, **exactly(12)))
    later = time.time() + 3  # six checks
    wait_until(lambda: all(record_of(remote, server).issued > later for server in movers), "more checks")
    assert sorted(server.log.count("Moving") for server in movers) == [0, 1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_server_drains_and_the_client_moves_with_no_failure(swarm, llama, local, number):
    _, leaver = swarm.serve(llama, "0:4", "4:8", flags=["--drain_timeout", "600"])
    remote = swarm.client(llama, max_retries=0)
    with remote.inference_session() as session:
        remote.generate(PROMPT, **exactly(3))
        (spare,) = swarm.serve(llama, "4:8")  # which the client has not heard of
        leaver.signal(number)
        wait_until(
            lambda: remote.generate(None, **exactly(1)).numel() and swarm.holder(session, 4) is spare, "the move"
        )
    assert leaver.exit_code() == 0
    assert_same(session.output_ids, local.generate(PROMPT, **exactly(session.output_ids.shape[1] - 8)))


def test_in_a_terminal_a_sole_holder_serves_on_until_a_second_ctrl_c(swarm, llama, local, tmp_path):
    need_program("tmux")

    def tmux(*words):
        return subprocess.run(
            ["tmux", "-S", tmp_path / "tmux", *words], capture_output=True, text=True, check=True
        ).stdout

    def screen_has(text):
        return text in tmux("capture-pane", "-p", "-J", "-S", "-")

    flags = ["--initial_peers", swarm.address, "--host_maddrs", "/ip4/127.0.0.1/tcp/0", "--torch_dtype", "float32"]
    serve = shlex.join([sys.executable, "-m", "tepals", "serve", llama, *flags, "--drain_timeout", "600"])
    tmux("new-session", "-d", f"trap : INT; {serve}; echo exit code $?; read _")
    try:
        wait_until(lambda: screen_has("Started"), "the server")
        remote = swarm.client(llama, max_retries=0, route_timeout=0)
        with remote.inference_session() as session:
            remote.generate(PROMPT, **exactly(3))
            wait_until(lambda: screen_has("10 tokens") and screen_has("1, using 16 of 16,384"), "the live view")
            tmux("send-keys", "C-c")
            wait_until(lambda: screen_has("0:8 of 8, draining"), "the drain")
            remote.generate(None, **exactly(17))
            assert_same(session.output_ids, local.generate(PROMPT, **exactly(20)))
            tmux("send-keys", "C-c")
            with pytest.raises((tepals.ServerError, tepals.NoRouteError)):
                wait_until(lambda: remote.generate(None, **exactly(1)) is None, "the server to stop")
        wait_until(lambda: screen_has("exit code 0"), "the exit")
    finally:
        tmux("kill-server")


def test_the_bootstrap_node_is_away_for_longer_than_a_record_lives(swarm, llama, local):
    flags = ["--host_maddrs", f"/ip4/127.0.0.1/tcp/{free_port()}"]
    bootstrap = swarm.command("bootstrap", *flags, machine="its own")
    swarm.address = bootstrap.address
    servers = swarm.serve(llama, "0:4", "4:8", flags=RESTLESS)
    remote = swarm.client(llama)
    bootstrap.kill()
    later = time.time() + 6
    wait_until(lambda: all(record_of(remote, server).issued > later for server in servers), "the old records to expire")
    assert_exact(remote, local)
    assert swarm.command("bootstrap", *flags, machine="its own").address == swarm.address
    assert_exact(swarm.client(llama), local)


def test_a_restarted_server_keeps_its_identity_beside_another_on_its_machine(swarm, llama, local):
    first, second = (swarm.launch(llama, span, machine="shared").started() for span in ("0:4", "4:8"))
    remote, ids = swarm.client(llama), {first.id, second.id}
    for _ in range(3):
        second.kill()
        second = swarm.launch(llama, "4:8", machine="shared").started()
        assert_exact(remote, local)
    manager = remote.remote_blocks.sequence_manager
    manager.update()
    assert len(ids) == 2 and {record.peer for record in manager.connection().servers.records(manager.settings())} == ids


def test_a_server_that_loads_slowly_is_joining_and_not_routed_to(swarm, llama, local, tmp_path):
    (gate := tmp_path / "gate").touch()
    swarm.serve(llama, "0:4")
    slow = swarm.launch(llama, "4:8", sabotage=partial(sabotage.loads_slowly, gate))
    slow.wait_for("Loading")
    remote = swarm.client(llama, route_timeout=0)
    assert record_of(remote, slow).state == "joining"
    with pytest.raises(tepals.NoRouteError, match=r"blocks 4:8.*still loading"):
        remote(PROMPT)
    gate.unlink()
    slow.started()
    assert_exact(remote, local)


def test_a_wrong_clock_is_stated_with_its_cure(swarm, llama):
    server = swarm.launch(llama, "0:8", sabotage=partial(sabotage.clock_ahead, 10))
    assert server.exit_code() == 1
    assert re.search(r"clock is \+1[01] s from its own; set both by NTP", server.log.splitlines()[-1])
