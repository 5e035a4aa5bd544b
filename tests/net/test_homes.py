"""Peers in homes of their own, behind slow uplinks, and what happens to homes."""

import os
import signal
import socket
from functools import partial
from pathlib import Path

import pytest
import torch

import tepals
from tepals.net import leftovers
from tests import sabotage
from tests.homes import homes_for
from tests.models import assert_close, local_blocks, states
from tests.needs import need_program, need_root
from tests.swarm import family, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def homes(swarm):
    need_root()
    need_program("tc", "iproute2")
    with homes_for(swarm, 5, megabits=4, rtt=0.01) as homes:
        homes.start_bootstrap(0)
        yield homes


def converse(model, address, gate, length):
    """A prompt, and one more token each time that the test removes the file `gate`."""
    blocks = tepals.AutoDistributedModel.from_pretrained(model, initial_peers=[address], audit_rate=0).layers
    hidden = states(1, length + 2)
    expected = local_blocks(model, hidden)
    with blocks.inference_session() as session, torch.no_grad():
        for start, end in (0, length), (length, length + 1), (length + 1, length + 2):
            assert_close(session.step(hidden[:, start:end]), expected[:, start:end])
            gate.touch()
            print(f"reached {end}", flush=True)
            wait_until(lambda: not gate.exists() or end == length + 2, "the test")  # noqa: B023


def test_a_server_that_dies_owing_its_copies_and_then_the_next_change_nothing(swarm, homes, llama, tmp_path):
    first, second = (homes.launch(nth, llama, span) for nth, span in [(1, "0:3"), (2, "3:6")])
    for server in first, second, homes.launch(3, llama, "6:8"), homes.launch(3, llama, "0:6", "--throughput", "1"):
        server.started()
    client = swarm.spawn(converse, llama, swarm.address, gate := tmp_path / "gate", 1500, sabotage=homes.within(4))
    for reached, server in (1500, second), (1501, first):
        client.wait_for(f"reached {reached}")
        server.kill()
        gate.unlink()
    assert client.exit_code() == 0


def test_a_server_is_not_blamed_when_the_next_never_acknowledges_its_forwards(swarm, llama):
    first = swarm.launch(llama, "0:4", sabotage=partial(sabotage.gives_up_forwards_after, 0.5))
    swarm.launch(llama, "4:8", sabotage=sabotage.never_acknowledges).started()
    first.started()
    hidden = states(1, 101)
    with swarm.client(llama, max_retries=0).inference_session() as session:
        session.step(hidden[:, :1])
        assert_close(session.step(hidden[:, 1:]), local_blocks(llama, hidden)[:, 1:])


def test_a_server_whose_address_changes_is_found_again(swarm, homes, llama, tmp_path):
    server = homes.launch(1, llama, "0:8").started()
    client = swarm.spawn(converse, llama, swarm.address, gate := tmp_path / "gate", 2, sabotage=homes.within(4))
    client.wait_for("reached 2")
    homes.address(1, host=2)
    gate.unlink()
    client.wait_for("reached 3")
    assert "address has changed from 11.0.1.1 to 11.0.1.2" in server.log


def test_a_server_whose_sockets_were_cleaned_away_makes_new_ones(swarm, llama):
    (server,) = swarm.serve(llama, "0:8")
    for member in family(server.process.pid):
        for path in {link.laddr for link in member.net_connections("unix") if link.laddr.startswith(leftovers.SOCKETS)}:
            Path(path).unlink(missing_ok=True)
    server.wait_for("sockets have been removed")
    assert_close(swarm.client(llama).model.layers(states(1, 3)), local_blocks(llama, states(1, 3)))


def test_only_dead_sockets_and_old_drafts_are_tidied_up(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(leftovers, "SOCKETS", f"{folder}/s-")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    sockets = {name: socket.create_server(f"{folder}/s-{name}.sock", family=socket.AF_UNIX) for name in "abc"}
    for name in "ab":
        sockets[name].close()
    for name in ("tepals-draft-old", "tepals-draft-new", "other"):
        (folder / name).mkdir()
    for name in ("s-a.sock", "s-c.sock", "tepals-draft-old", "other"):
        os.utime(folder / name, (0, 0))
    leftovers.remove_leftovers()
    sockets["c"].close()
    assert sorted(os.listdir(folder)) == ["other", "s-b.sock", "s-c.sock", "tepals-draft-new"]  # noqa: PTH208


def test_a_long_session_moves_from_a_draining_server_without_a_replay_in_its_way(swarm, llama, tmp_path):
    _, leaver = swarm.serve(llama, "0:4", "4:8")
    remote, hidden = swarm.client(llama), states(1, 304)
    expected, gate = local_blocks(llama, hidden), tmp_path / "gate"
    with remote.inference_session() as session:
        session.step(hidden[:, :300])
        (spare,) = swarm.serve(llama, "4:8", sabotage=partial(sabotage.gated, gate))
        remote.remote_blocks.sequence_manager.update()
        gate.touch()
        leaver.signal(signal.SIGTERM)
        spare.wait_for("step queued")
        for at in (300, 301):
            assert_close(session.step(hidden[:, at : at + 1]), expected[:, at : at + 1])
            assert swarm.holder(session, 4) is leaver
        gate.unlink()
        assert leaver.exit_code() == 0
        assert_close(session.step(hidden[:, 302:]), expected[:, 302:])
        assert swarm.holder(session, 4) is spare
    assert spare.log.count("pass of [64]") == 4, "its cache was built once"
