"""Batching, paging, precision and placement, on real servers."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import tepals
from tepals.client.session import replay_log
from tests import sabotage, simulated_device
from tests.models import assert_close, assert_same, exactly, llama_config, local_blocks, local_model, states, tokens
from tests.swarm import record_of, wait_until

pytestmark = pytest.mark.slow

WIDEST = llama_config().intermediate_size


def test_one_route_mixes_three_precisions(swarm, llama):
    for span, dtype in {"0:3": "float32", "3:6": "bfloat16", "6:8": "float16"}.items():
        swarm.launch(llama, span, "--torch_dtype", dtype)
    servers = [server.started() for server in swarm.peers[1:]]
    ids = tokens(2, 20)
    expected = local_model(llama)(ids).logits
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        remote = swarm.client(llama, torch_dtype=dtype)
        with remote.inference_session() as session:
            logits = torch.cat([remote(ids[:, :19]).logits, remote(ids[:, 19:]).logits], 1)
        assert [span.peer_id for span in session.route] == [server.id for server in servers]
        assert logits.dtype == dtype
        assert (logits - expected).norm() / expected.norm() < 0.08


def test_a_value_too_large_for_float16_is_noticed_and_routed_around(swarm, llama):
    (narrow,) = swarm.serve(llama, "0:8", flags=["--torch_dtype", "float16", "--throughput", "1e9"])
    remote, hidden = swarm.client(llama), states(1, 4)
    hidden[0, 2, 0] = 70000
    with pytest.raises(tepals.PrecisionError, match=r"blocks 0:8 .*float16"):
        remote.model.layers(hidden)
    assert remote.model.layers(states(1, 4)).isfinite().all()
    assert not remote.remote_blocks.sequence_manager.connection().servers.reputation.is_banned(narrow.id)
    swarm.serve(llama, "0:8", flags=["--throughput", "1"])
    torch.testing.assert_close(remote.model.layers(hidden), local_blocks(llama, hidden), atol=1e-3, rtol=1e-6)


def test_an_exception_fails_one_member_of_a_batch_alone(swarm, llama, tmp_path):
    gate = tmp_path / "gate"
    (server,) = swarm.serve(llama, "0:8", sabotage=partial(sabotage.gated, gate))
    blocks = swarm.client(llama, max_retries=0).model.layers
    inputs = [states(1, length, seed=length) for length in (2, 3, 4, 7)]
    inputs[2][0, 0, 0] = sabotage.POISON
    gate.touch()
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(blocks, inputs[0])]
        server.wait_for(r"pass of \[2\]")
        results += [pool.submit(blocks, hidden) for hidden in inputs[1:]]
        wait_until(lambda: server.log.count("step queued") == 4, "the steps to queue")
        gate.unlink()
        with pytest.raises(tepals.ServerError, match="raised RuntimeError"):
            results[2].result()
        for index in (0, 1, 3):
            assert_close(results[index].result(), local_blocks(llama, inputs[index]))
    assert "pass of [3, 4, 7]" in server.log


@pytest.mark.parametrize(("family", "kernels"), [("llama", "auto"), ("llama", "plain"), ("gpt2", "auto")])
def test_everything_a_block_touches_is_on_its_device(request, swarm, family, kernels):
    source = request.getfixturevalue(family)
    flags = ["--device", "sim:0", "--kernels", kernels, "--throughput", "eval"]
    (server,) = swarm.serve(source, "0:8", flags=flags, sabotage=simulated_device.install)
    remote = swarm.client(source, max_retries=0)
    options = exactly(6, num_beams=2, attention_mask=torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]))
    assert_same(remote.generate(tokens(2, 4), **options), local_model(source).generate(tokens(2, 4), **options))
    hidden, prompts = states(1, 5), states(8, 1, 2)
    assert_close(remote.transformer.h(hidden, prompts), local_blocks(source, hidden, prompts=prompts))
    record = record_of(remote, server)
    assert record.device == "sim" and 0 < record.throughput < record.prefill_throughput
    assert "differs" not in server.log


@pytest.mark.parametrize("misplaced", ["cache", "positions"])
def test_the_simulated_device_notices_a_misplaced_tensor(swarm, llama, misplaced):
    server = swarm.launch(llama, "0:8", "--device", "sim:0", sabotage=partial(simulated_device.install, misplaced))
    server.wait_for("on both sim:0 and cpu")
    assert "Started" not in server.log


@pytest.mark.parametrize("client_chunk", [replay_log.CHUNK_TOKENS, 4000], ids=["chunked by the client", "in one frame"])
def test_a_long_prompt_is_chunked_while_others_keep_stepping(swarm, llama, local, tmp_path, monkeypatch, client_chunk):
    monkeypatch.setattr(replay_log, "CHUNK_TOKENS", client_chunk)
    flags = ["--attn_cache_tokens", "4096", "--prefill_tokens", "48"]
    (server,) = swarm.serve(llama, "0:8", flags=flags, sabotage=partial(sabotage.gated, tmp_path / "gate"))
    remote, ids = swarm.client(llama), tokens(1, 4000)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(remote, ids)
        server.wait_for(r"pass of \[48\]")
        assert_same(remote.generate(tokens(1, 3), **exactly(10)), local.generate(tokens(1, 3), **exactly(10)))
        assert_close(long.result().logits, local(ids).logits)
    passes = [list(map(int, line[9:-1].split(","))) for line in server.log.splitlines() if line.startswith("pass of")]
    assert max(sum(size for size in sizes if size > 1) for sizes in passes) == 48
    assert any(sizes[0] == 1 < sizes[-1] for sizes in passes), "decode steps share passes with the prompt"


def test_64_sessions_share_a_cache_with_room_for_8(swarm, llama):
    length = 40  # three pages
    servers = swarm.serve(llama, "0:4", "4:8", flags=["--attn_cache_tokens", str(8 * 48), "--update_period", "2"])
    clients, together = [swarm.client(llama, max_retries=0) for _ in range(2)], threading.Barrier(64)

    def converse(seed):
        hidden = states(1, length, seed=seed)
        together.wait()
        with clients[seed % 2].inference_session() as session:
            return torch.cat([session.step(step) for step in hidden.split([10, *[1] * 30], 1)], 1)

    with ThreadPoolExecutor(64) as pool:
        results = list(pool.map(converse, range(64)))
    for seed, result in enumerate(results):
        assert_close(result, local_blocks(llama, states(1, length, seed=seed)))
    for server in servers:
        wait_until(lambda server=server: record_of(clients[0], server).free_tokens == 8 * 48, "every page to be free")


def test_a_session_moves_from_a_full_or_small_cache_to_one_with_room(swarm, llama):
    (small,) = swarm.serve(llama, "0:8", flags=["--attn_cache_tokens", "32", "--throughput", "1e9"])
    remote, hidden = swarm.client(llama), states(1, 40)
    with pytest.raises(tepals.InvalidRequestError, match=r"cache of 48 tokens.*holds 32"):
        remote.model.layers(hidden)
    (large,) = swarm.serve(llama, "0:8", flags=["--throughput", "1"])
    record_of(remote, large)
    with remote.inference_session() as first, remote.inference_session() as second:
        first.step(hidden[:, :30])
        assert_close(second.step(hidden[:, :5]), local_blocks(llama, hidden)[:, :5])
        assert (swarm.holder(first, 0), swarm.holder(second, 0)) == (small, large)
        assert_close(first.step(hidden[:, 30:]), local_blocks(llama, hidden)[:, 30:])
        assert swarm.holder(first, 0) is large


def test_a_session_moves_from_a_server_whose_length_it_outgrows(swarm, llama):
    (short,) = swarm.serve(llama, "0:8", flags=["--inference_max_length", "20", "--throughput", "1e9"])
    remote, hidden = swarm.client(llama), states(1, 21)
    with pytest.raises(tepals.InvalidRequestError, match=r"Maximum length exceeded: 21 .* allow 20"):
        remote.model.layers(hidden)
    (long,) = swarm.serve(llama, "0:8", flags=["--throughput", "1"])
    record_of(remote, long)
    with remote.inference_session() as session:
        session.step(hidden[:, :20])
        assert swarm.holder(session, 0) is short
        assert_close(session.step(hidden[:, 20:]), local_blocks(llama, hidden)[:, 20:])
        assert swarm.holder(session, 0) is long


@pytest.mark.parametrize(("flag", "value"), [("--max_batch_size", 5), ("--max_chunk_size_bytes", 5 * 4 * WIDEST)])
def test_a_pass_can_be_bounded_in_tokens_or_in_bytes(swarm, llama, tmp_path, flag, value):
    (server,) = swarm.serve(llama, "0:8", flags=[flag, value], sabotage=partial(sabotage.gated, tmp_path / "gate"))
    assert_close(swarm.client(llama).model.layers(states(1, 12)), local_blocks(llama, states(1, 12)))
    assert re.findall(r"pass of \[(\d+)\]", server.log)[-3:] == ["5", "5", "2"]


@pytest.mark.parametrize("flag", ["--step_timeout", "--session_timeout"])
def test_a_session_that_times_out_frees_its_pages_and_goes_on_unharmed(swarm, llama, flag):
    (server,) = swarm.serve(llama, "0:8", flags=[flag, "3", "--attn_cache_tokens", "64", "--update_period", "0.5"])
    remote, hidden = swarm.client(llama, max_retries=0), states(1, 6)
    with remote.inference_session() as session:
        session.step(hidden[:, :5])
        stepped = time.time()
        wait_until(lambda: (r := record_of(remote, server)).issued > stepped and r.free_tokens == 64, "the timeout")
        assert_close(session.step(hidden[:, 5:]), local_blocks(llama, hidden)[:, 5:])


def test_a_step_that_waits_past_the_servers_request_timeout_is_turned_away(swarm, llama, caplog):
    swarm.serve(llama, "0:8", flags=["--request_timeout", "0.5", "--attn_cache_tokens", "16"])
    remote, hidden = swarm.client(llama), states(1, 5)
    with ThreadPoolExecutor() as pool, caplog.at_level("INFO", "tepals"):
        with remote.inference_session() as session:
            session.step(hidden)
            waiting = pool.submit(remote.model.layers, hidden)
            wait_until(lambda: "a step waited for 0.5 s" in caplog.text, "the refusal")
        assert_close(waiting.result(), local_blocks(llama, hidden))


def hold_a_session(model, address):
    remote = tepals.AutoDistributedModelForCausalLM.from_pretrained(model, initial_peers=[address])
    with remote.inference_session() as session:
        session.step(states(1, 100))
        print("holding", flush=True)
        threading.Event().wait()


@pytest.mark.parametrize("end", ["killed", "killed with its daemon", "frozen"])
def test_a_lost_clients_pages_are_freed(swarm, llama, end):
    (server,) = swarm.serve(llama, "0:8", flags=["--attn_cache_tokens", "160", "--update_period", "2"])
    watcher, client = swarm.client(llama), swarm.spawn(hold_a_session, llama, swarm.address)
    client.wait_for("holding")
    wait_until(lambda: record_of(watcher, server).free_tokens == 160 - 112, "the session to take seven pages")
    client.kill() if "daemon" in end else client.signal(signal.SIGSTOP if end == "frozen" else signal.SIGKILL)
    wait_until(lambda: record_of(watcher, server).free_tokens == 160, "the pages to be freed")


def test_a_session_that_is_dropped_unclosed_frees_its_pages(swarm, llama):
    (server,) = swarm.serve(llama, "0:8", flags=["--attn_cache_tokens", "160", "--update_period", "2"])
    remote = swarm.client(llama)
    output = remote(tokens(1, 20), use_cache=True)
    wait_until(lambda: record_of(remote, server).free_tokens == 128, "the session to take two pages")
    del output
    wait_until(lambda: record_of(remote, server).free_tokens == 160, "the pages to be freed")
