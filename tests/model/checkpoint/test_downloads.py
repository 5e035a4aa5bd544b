import json
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from huggingface_hub import constants, file_download, hf_hub_download

from tepals.core.errors import CheckpointError
from tepals.model.checkpoint.checkpoint import Checkpoint
from tests.hub import Hub, use_hub
from tests.models import assert_close, local_model, tokens

pytestmark = pytest.mark.slow

NAME = "someone/model"


@pytest.fixture
def hub(gpt2, monkeypatch):
    with Hub(gpt2) as hub:
        use_hub(hub.url, patch=monkeypatch.setattr)
        hub.places = json.loads(Path(gpt2, "model.safetensors.index.json").read_text())["weight_map"]
        yield hub
        hub.shutdown()


def shards_of(hub, wanted):
    return sorted({shard for name, shard in hub.places.items() if wanted(name)})


def read_shard(hub, checkpoint, shard):
    return checkpoint.tensors(lambda name: hub.places[name] == shard)


def test_a_server_fetches_only_its_blocks_and_a_client_only_the_rest(hub, swarm, gpt2, tmp_path):
    serve = partial(swarm.serve, NAME, flags=["--cache_dir", tmp_path / "shared"], sabotage=partial(use_hub, hub.url))
    serve("6:8", "6:8")
    assert sorted(hub.shards_sent()) == shards_of(hub, lambda name: ".h.6." in name or ".h.7." in name)
    swarm.serve(gpt2, "0:6")
    hub.requests.clear()
    remote = swarm.client(NAME, cache_dir=tmp_path / "the client's")
    assert sorted(hub.shards_sent()) == shards_of(hub, lambda name: ".h." not in name)
    assert_close(remote(tokens(1, 4)).logits, local_model(gpt2)(tokens(1, 4)).logits)


def test_a_broken_download_resumes_and_a_damaged_one_is_thrown_away(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    cut, damaged, *_ = shards_of(hub, bool)
    hub.cut_once, hub.damaged, checkpoint = {cut}, {damaged}, Checkpoint(NAME, cache_dir=tmp_path)
    assert read_shard(hub, checkpoint, cut)
    assert [first > 0 for method, name, first in hub.requests if (method, name) == ("GET", cut)] == [False, True]
    with pytest.raises(CheckpointError, match="damaged on its way"):
        read_shard(hub, checkpoint, damaged)
    hub.damaged.clear()
    assert read_shard(hub, checkpoint, damaged)


def break_off(hub, checkpoint, shard, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
        patch.setattr(file_download.time, "sleep", Mock(side_effect=KeyboardInterrupt))  # before it retries
        hub.cut_once = {shard}
        read_shard(hub, checkpoint, shard)


def test_a_download_resumes_after_a_restart_and_leaves_no_part(hub, tmp_path, monkeypatch):
    shard = shards_of(hub, bool)[0]
    break_off(hub, Checkpoint(NAME, cache_dir=tmp_path), shard, monkeypatch)
    assert read_shard(hub, Checkpoint(NAME, cache_dir=tmp_path), shard)
    assert [first > 0 for method, name, first in hub.requests if (method, name) == ("GET", shard)] == [False, True]
    assert not [*tmp_path.rglob("*.part"), *tmp_path.rglob("*.incomplete")]


def test_a_file_that_we_failed_to_fetch_is_not_ours_and_an_evicted_one_is_not_kept_open(hub, tmp_path, monkeypatch):
    theirs, first, second, *_ = shards_of(hub, bool)
    checkpoint = Checkpoint(NAME, cache_dir=tmp_path, max_disk_space=350_000)  # room for one
    break_off(hub, checkpoint, theirs, monkeypatch)
    hf_hub_download(NAME, theirs, cache_dir=tmp_path)
    held = [read_shard(hub, checkpoint, shard) for shard in (theirs, first, second)]
    assert sorted(path.name for path in checkpoint.folder.glob("*.safetensors")) == [theirs, second]
    assert all(held) and not [*tmp_path.rglob("*.part")]
    assert not any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())


def test_a_server_that_cannot_fetch_other_blocks_stays_and_moves_when_it_can(hub, swarm, gpt2, tmp_path):
    flags = ["--cache_dir", tmp_path, "--num_blocks", "2", "--mean_balance_check_period", "0.5", "--update_period", "1"]
    (mover,) = swarm.serve(NAME, None, flags=flags, sabotage=partial(use_hub, hub.url))
    hub.damaged = set(hub.places.values())
    swarm.serve(gpt2, "0:6")
    mover.wait_for("Staying on blocks 0:2")
    hub.damaged = set()
    mover.wait_for("Started: blocks 6:8")


def test_the_cap_evicts_our_least_used_files_and_never_anyone_elses(hub, tmp_path):
    theirs, first, second, third, *_ = shards_of(hub, bool)
    hf_hub_download(NAME, theirs, cache_dir=tmp_path)
    checkpoint = Checkpoint(NAME, cache_dir=tmp_path, max_disk_space=650_000)  # room for two
    for shard in (theirs, first, second, first, third):
        read_shard(hub, checkpoint, shard)
    assert sorted(path.name for path in checkpoint.folder.glob("*.safetensors")) == [theirs, first, third]
    assert set(tmp_path.glob("*/blobs/*")) == {path.resolve() for path in checkpoint.folder.iterdir()}

    with pytest.raises(CheckpointError, match="Raise --max_disk_space"):
        read_shard(hub, Checkpoint(NAME, cache_dir=tmp_path, max_disk_space=1000), second)
    with checkpoint._shard(first), checkpoint._shard(third), pytest.raises(CheckpointError, match="in use"):
        read_shard(hub, checkpoint, second)
    assert hub.shards_sent() == [theirs, first, second, third]


@pytest.mark.parametrize("source", ["folder", "cached"])
def test_local_weights_are_served_with_no_request(hub, swarm, gpt2, tmp_path, source):
    if source == "cached":
        Checkpoint(NAME, cache_dir=tmp_path).fetch()
    hub.requests.clear()
    model, sabotage = gpt2 if source == "folder" else NAME, partial(use_hub, hub.url, offline=source == "cached")
    swarm.serve(model, "0:8", flags=["--cache_dir", tmp_path], sabotage=sabotage)
    assert_close(swarm.client(gpt2)(tokens(1, 4)).logits, local_model(gpt2)(tokens(1, 4)).logits)
    assert hub.requests == []


def test_a_gated_model_is_refused_before_any_download(hub, swarm, tmp_path):
    server = swarm.launch("gated/model", "0:8", "--cache_dir", tmp_path, sabotage=partial(use_hub, hub.url))
    assert server.exit_code() == 1 and hub.shards_sent() == []
    (line,) = server.log.splitlines()
    assert "is gated" in line and "token" in line
