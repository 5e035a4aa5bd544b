"""Joining a swarm, and choosing among its servers."""

import multiprocessing
import shutil
import subprocess
import sys
from functools import partial

import psutil
import pytest

import tepals
from tests import sabotage
from tests.models import assert_close, llama_config, save_random, states, tokens
from tests.swarm import PATIENCE, record_of, wait_until

pytestmark = pytest.mark.slow


def test_copies_of_a_folder_are_one_model(swarm, llama, local, tmp_path):
    swarm.serve(llama, "0:4")
    swarm.serve(shutil.copytree(llama, tmp_path / "another name"), "4:8")
    remote = swarm.client(shutil.copytree(llama, tmp_path / "a third"))
    assert_close(remote(tokens(1, 9)).logits, local(tokens(1, 9)).logits)


def test_other_weights_under_the_same_name_are_never_routed_to(swarm, llama, local, tmp_path):
    genuine = shutil.copytree(llama, tmp_path / "a" / "model")
    impostor = save_random(tmp_path / "b" / "model", llama_config(), seed=1)
    swarm.serve(genuine, "0:4", flags=["--dht_prefix", "shared"])
    swarm.serve(impostor, "4:8", flags=["--dht_prefix", "shared", "--throughput", "1e9"])
    remote = swarm.client(genuine, dht_prefix="shared", route_timeout=0)
    with pytest.raises(tepals.NoRouteError, match=r"blocks 4:8.*other weights"):
        remote(tokens(1, 9))
    swarm.serve(genuine, "4:8", flags=["--dht_prefix", "shared", "--throughput", "1"])
    assert_close(remote(tokens(1, 9)).logits, local(tokens(1, 9)).logits)


def test_one_live_peer_is_enough_and_a_closed_one_is_named(steady, swarm, llama, local):
    assert swarm.address
    swarm.bootstrap.kill()
    remote = steady.client(llama, initial_peers=[swarm.address, steady.address])
    assert_close(remote(tokens(1, 4)).logits, local(tokens(1, 4)).logits)
    children = set(psutil.Process().children())
    with pytest.raises(tepals.NetworkError, match=f"{swarm.address} .*connection refused"):
        steady.client(llama, initial_peers=[swarm.address])
    assert set(psutil.Process().children()) <= children

    server = swarm.launch(llama, "0:8")
    assert server.exit_code() == 1
    assert swarm.address in server.log.splitlines()[-1] and "Traceback" not in server.log
    swarm.launch(llama, "0:8", "--initial_peers", swarm.address, steady.address, "--dht_prefix", "w3").started()
    swarm.peers[-1].process.terminate()
    assert swarm.peers[-1].exit_code() == 0


def test_peers_come_from_the_environment_or_a_hivemind_dht(steady, llama, monkeypatch):
    with pytest.raises(tepals.InvalidRequestError, match="TEPALS_INITIAL_PEERS"):
        steady.client(llama, initial_peers=None)

    class RunningDht:
        def get_visible_maddrs(self):
            return [steady.address]

    blocks = tepals.RemoteSequential(tepals.AutoDistributedConfig.from_pretrained(llama), dht=RunningDht())
    steady.managers.append(blocks.sequence_manager)
    monkeypatch.setenv("TEPALS_INITIAL_PEERS", steady.address)
    assert_close(blocks(states(1, 2)), steady.client(llama, initial_peers=None).model.layers(states(1, 2)))


def test_settings_on_the_config_take_effect_after_loading(steady, llama, capsys):
    remote = steady.client(llama, route_timeout=0, show_route=True)
    remote(tokens(1, 2))
    assert f"4:8 on …{steady.llama_servers[1].id[-6:]}" in capsys.readouterr().err
    for name, value, complaint in [
        ("blocked_servers", [steady.llama_servers[1].id], "blocks 4:8.*blocked_servers"),
        ("allowed_servers", [steady.llama_servers[1].id], "blocks 0:4.*allowed_servers"),
        ("dht_prefix", "elsewhere", "blocks 0:8.*dht_prefix"),
        ("active_adapter", "some/lora", "No server hosts the adapter 'some/lora'"),
    ]:
        setattr(remote.config, name, value)
        with pytest.raises(tepals.TepalsError, match=complaint):
            remote(tokens(1, 2))
        setattr(remote.config, name, None)


@pytest.mark.parametrize(
    "options",
    [
        {"rope_theta": 5},
        {"torch_dtype": "int8"},
        {"max_retries": -1},
        {"connect_timeout": "5"},
        {"tuning_mode": "prefix"},
        {"pre_seq_len": 0, "tuning_mode": "ptune"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_keyword_that_cannot_be_honoured_is_named(steady, llama, options):
    with pytest.raises(tepals.InvalidRequestError, match=next(iter(options))):
        steady.client(llama, **options)


def test_routing_prefers_the_nearer_server(swarm, llama):
    (far,) = swarm.serve(llama, "0:8", flags=["--throughput", "1e9"], sabotage=partial(sabotage.distant, 0.15))
    (near,) = swarm.serve(llama, "0:8", flags=["--throughput", "200"])
    manager = swarm.client(llama).remote_blocks.sequence_manager
    assert {manager.make_sequence()[0].peer_id for _ in range(10)} == {near.id}
    manager.config.blocked_servers = [near.id]
    assert manager.make_sequence()[0].peer_id == far.id


def test_routing_believes_its_own_clock_over_a_record(swarm, llama):
    (braggart,) = swarm.serve(llama, "0:8", flags=["--throughput", "1e9"], sabotage=partial(sabotage.slow, llama, 1))
    (honest,) = swarm.serve(llama, "0:8", flags=["--throughput", "50"])
    remote, holders = swarm.client(llama), []
    for _ in range(2):
        with remote.inference_session() as session:
            session.step(states(1, 1))
            session.step(states(1, 1))
            holders.append(swarm.holder(session, 0))
    assert holders == [braggart, honest]


def test_servers_announce_the_links_that_they_have_measured(steady, remote):
    first, second = steady.llama_servers
    wait_until(lambda: second.id in record_of(remote, first).next_rtts, "the first server to ping the second")


def fork_and_score(model, address):
    def load():
        return tepals.AutoDistributedModelForCausalLM.from_pretrained(model, initial_peers=[address])

    def in_child():
        assert_close(inherited(tokens(1, 4)).logits, expected)
        assert_close(load()(tokens(1, 4)).logits, expected)

    inherited = load()
    expected = inherited(tokens(1, 4)).logits
    daemons = psutil.Process().children()
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    assert_close(inherited(tokens(1, 4)).logits, expected)
    assert psutil.Process().children() == daemons


def test_models_work_in_forked_children(steady, swarm, llama):
    assert swarm.spawn(fork_and_score, llama, steady.address).exit_code() == 0


PROGRAM = """
import logging, multiprocessing, sys, warnings
import tepals
assert not {"torch", "hivemind", "transformers"} & set(sys.modules)
import psutil, torch
def state():
    return logging.getLevelName(30), logging.root.handlers[:], torch.multiprocessing.get_sharing_strategy()
before = state()
tepals.ClientConfig
assert multiprocessing.get_start_method(allow_none=True) is None
model = tepals.AutoDistributedModelForCausalLM.from_pretrained(sys.argv[1], initial_peers=sys.argv[2:])
session = model.inference_session()
session.step(torch.ones(1, 1, 64))
assert state() == before and "bitsandbytes" not in sys.modules
print(*[child.pid for child in psutil.Process().children()])
"""


def test_a_program_keeps_its_globals_and_exits_quietly_with_no_process_left(steady, llama):
    done = subprocess.run([sys.executable, "-c", PROGRAM, llama, steady.address], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not psutil.pid_exists(int(done.stdout))
