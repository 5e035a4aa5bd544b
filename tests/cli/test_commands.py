import runpy
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tepals.cli.main import build_parser
from tepals.core.blocks import Blocks
from tests import sabotage
from tests.models import assert_close, tokens
from tests.swarm import free_port, record_of

LOOPBACK = ["--host_maddrs", "/ip4/127.0.0.1/tcp/0"]


def test_help_does_not_load_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tepals", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and all(command in done.stdout for command in ("demo", "chat", "serve", "bootstrap"))
    assert " tepals.cli.serve" in done.stderr and " torch" not in done.stderr


def test_flags_take_dashes_or_underscores():
    flags = ["--block-indices", "1:3", "--dht-prefix=x-y", "--initial_peers", "A", "B"]
    args = build_parser().parse_args(["serve", "a-b", *flags])
    assert (args.model, args.block_indices, args.dht_prefix, args.initial_peers) == (
        "a-b",
        Blocks(1, 3),
        "x-y",
        ["A", "B"],
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--block_indices", "6:12"], "has blocks 0:8"),
        (["--block_indices", "4"], "range like 0:10"),
        (["--device", "cuda:99"], "cuda:99"),
        (["-c", "~nobody-at-all/x"], "Cannot read"),
        (["--public_name", "a\x1b[0m"], "control character"),
        (["--throughput", "nan"], "not a number"),
        (["--initial_peers", "localhost:31337"], "not a multiaddr"),
        (["--host_maddrs", "/ip4/127.0.0.1/udp/0"], "Cannot start libp2p"),
        (["--identity_path", "/"], "identity file"),
        (["--num_blocks", "3"], "Give only one"),
        (["--public_ip", "127.0.0.1"], "needs --port"),
        (["--expiration", "5"], "longer than --update_period"),
        (["-c", "/no/such.yml"], "Cannot read /no/such.yml"),
        (["--quantum"], "--quantum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line_and_no_announcement(shared, llama, flags, cause):
    server = shared.launch(llama, "0:8", *flags)
    assert server.exit_code() in (1, 2)
    (complaint,) = [line for line in server.log.splitlines() if " INFO " not in line]
    assert cause in complaint and "Loading" not in server.log


@pytest.mark.parametrize(
    ("words", "cause"), [(["/no/such/folder", "--new_swarm"], "neither a folder"), (["m"], "No swarm")]
)
def test_a_missing_model_or_swarm_is_named(swarm, words, cause):
    server = swarm.command("serve", *words)
    assert server.exit_code() == 1 and cause in server.log and len(server.log.splitlines()) == 1


def test_a_busy_port_or_identity_is_named(shared, llama):
    port = shared.address.split("/")[4]
    (key,) = shared.folder.glob("machine0/**/*.key")
    for flags, cause in [(["--port", port], "already in use"), (["--identity_path", key], "Another process is using")]:
        server = shared.command("serve", llama, "--new_swarm", *flags)
        assert server.exit_code() == 1 and cause in server.log.splitlines()[-1]


def test_a_bootstrap_node_counts_its_servers_each_refresh_period(swarm, llama):
    second = swarm.command(
        "bootstrap", "--initial_peers", swarm.address, "--refresh_period", "0.5", "--no_relay", *LOOPBACK
    )
    swarm.serve(llama, "0:8")
    second.wait_for("Servers online: 1")


def test_a_bootstrap_node_writes_a_config_that_joins_its_private_swarm_by_name(swarm, llama, tmp_path):
    port, file = free_port(), tmp_path / "join.yml"
    flags = ["--host_maddrs", f"/ip4/127.0.0.1/tcp/{port}", "--announce_maddrs", f"/dns4/localhost/tcp/{port}"]
    swarm.command("bootstrap", "--private", "--write_config", file, *flags).wait_for("Join it")
    swarm.command("serve", llama, "-c", file, "--throughput", "1", *LOOPBACK).started()
    assert "/dns4/localhost" in file.read_text()


def test_doctor_passes_a_sound_machine_and_says_what_to_fix_on_another(shared, tmp_path):
    (tmp_path / "serve.yml").write_text(f"model: m\nmax_memory: 6GiB\ninitial_peers: [{shared.address}]")
    sound = shared.command("doctor", "-c", tmp_path / "serve.yml", "--device", "cpu", *LOOPBACK)
    (tmp_path / "file").touch()
    flags = [
        "--initial_peers",
        shared.address,
        "--device",
        "cuda:99",
        "--cache_dir",
        tmp_path / "file" / "cache",
        *LOOPBACK,
    ]
    broken = shared.command("doctor", *flags, sabotage=partial(sabotage.clock_ahead, 10))
    assert (sound.exit_code(), [line[:2] for line in sound.log.splitlines()]) == (0, ["ok"] * 4)
    assert broken.exit_code() == 1
    for line, cure in zip(broken.log.splitlines()[1:], ["--device cpu", "--cache_dir", "NTP"], strict=True):
        assert line.startswith("FIX") and cure in line


def test_a_server_can_start_a_swarm_and_withdraws_when_stopped(swarm, llama, local):
    flags = ["--new_swarm", "--host_maddrs", "/ip4/127.0.0.1/tcp/0", "--torch_dtype", "float32"]
    swarm.address = swarm.command("serve", llama, *flags).started().address
    (second,) = swarm.serve(llama, "0:4")
    remote, (daemon,) = swarm.client(llama), psutil.Process(second.process.pid).children()
    assert record_of(remote, second).state == "online"
    second.signal(signal.SIGINT)
    assert second.exit_code() == 0 and not daemon.is_running()
    assert record_of(remote, second).state == "offline"
    assert_close(remote(tokens(1, 4)).logits, local(tokens(1, 4)).logits)


def run_as_main(module, *words):
    """What `python -m` does, in a peer that has the libraries loaded."""
    sys.argv[1:] = words
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def test_petals_entry_points_start_a_swarm(swarm, llama):
    node = swarm.spawn(run_as_main, "tepals.cli.run_dht", *LOOPBACK)
    server = swarm.spawn(run_as_main, "tepals.cli.run_server", llama, "--initial_peers", node.address, *LOOPBACK)
    assert "Started: blocks 0:8" in server.started().log
    for peer in (node, server):
        peer.signal(signal.SIGTERM)
    assert [node.exit_code(), server.exit_code()] == [0, 0]
