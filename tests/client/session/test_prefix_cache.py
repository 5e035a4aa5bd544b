"""The prefix cache, and fewer bytes on the wire."""

import pytest
import torch

import tepals
from tepals.client.session.hop import Hop
from tests.models import assert_close, assert_same, exactly, local_blocks, states, tokens
from tests.swarm import record_of, wait_until

SYSTEM = tokens(1, 100, seed=7)
LOGITS = exactly(4, output_logits=True, return_dict_in_generate=True)


@pytest.fixture
def starts(monkeypatch):
    """The position of each step that this process sends."""
    positions, send = [], Hop.send
    monkeypatch.setattr(
        Hop, "send", lambda hop, chunk, *rest: positions.append(chunk.position) or send(hop, chunk, *rest)
    )
    return positions


def skipped(remote, local, starts, *parts, **options):
    """Generates exactly. Returns how much of the prompt was not sent, and the whole text."""
    starts.clear()
    ours, theirs = (
        remote.generate(torch.cat(parts, 1), **LOGITS, **options),
        local.generate(torch.cat(parts, 1), **LOGITS),
    )
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    return min(starts), ours.sequences


def test_two_chats_that_share_a_system_prompt_both_keep_their_prefix(steady, llama, local, starts):
    remote, chats, found = steady.client(llama), [SYSTEM, SYSTEM], []
    for turn in range(6):
        count, chats[turn % 2] = skipped(remote, local, starts, chats[turn % 2], tokens(1, 30, seed=turn))
        found.append(count)
    assert found == [0, 96, 128, 128, 160, 160]
    assert skipped(remote, local, starts, SYSTEM[:, :96])[0] == 80, "the last token is always fed"
    assert_same(*(model.generate(SYSTEM, **exactly(6, num_beams=2)) for model in (remote, local)))

    with remote.inference_session() as session:
        remote.generate(SYSTEM, **exactly(2))
        session.position = 70  # into a page that is not its own
        assert_close(remote(tokens(1, 3)).logits, local(torch.cat([SYSTEM[:, :70], tokens(1, 3)], 1)).logits[:, 70:])
    assert skipped(remote, local, starts, SYSTEM)[0] == 96


def test_a_prefix_is_private_to_its_client_its_scope_and_its_precision(steady, llama, local, remote, starts):
    other = steady.client(llama, compression="int8")
    remote.generate(SYSTEM, **exactly(1))
    other.generate(SYSTEM, **exactly(1))
    other.config.compression = None
    assert skipped(other, local, starts, SYSTEM)[0] == 0
    with other.inference_session() as session:
        session.scope = "another key"
        assert skipped(other, local, starts, SYSTEM)[0] == 0
    assert skipped(other, local, starts, SYSTEM)[0] == 96
    other.config.prefix_cache = False
    assert skipped(other, local, starts, SYSTEM)[0] == 0


def test_a_prefix_gives_way_under_pressure_and_a_session_that_began_from_one_survives_a_loss(
    swarm, llama, local, starts
):
    flags = ["--attn_cache_tokens", "256", "--update_period", "0.5", "--expiration", "60"]
    (first,) = swarm.serve(llama, "0:8", flags=flags)
    remote = swarm.client(llama, max_retries=0)
    remote.generate(SYSTEM, **exactly(1))
    wait_until(lambda: (record := record_of(remote, first)).tokens_served and record.free_tokens == 256, "free pages")
    assert_close(remote(tokens(1, 250)).logits, local(tokens(1, 250)).logits)
    assert [skipped(remote, local, starts, SYSTEM)[0] for _ in range(2)] == [0, 96]

    remote.config.max_retries = 10
    with remote.inference_session() as session:
        remote.generate(SYSTEM, **exactly(2))
        swarm.launch(llama, "0:8"), first.kill()
        remote.generate(**exactly(3))
    assert_same(session.output_ids, local.generate(SYSTEM, **exactly(5)))


def test_generation_gets_only_its_last_position_back_from_the_last_hop(remote, monkeypatch):
    lengths, on_output = {4: 0, 8: 0}, Hop._receive_output

    def count(hop, number, frame, now):
        lengths[hop.span.end] += frame.tensors["hidden"].shape[1]
        on_output(hop, number, frame, now)

    monkeypatch.setattr(Hop, "_receive_output", count)
    remote.generate(tokens(1, 150, seed=11), **exactly(1))
    assert lengths == {4: 150, 8: 1}


@pytest.mark.parametrize(
    ("compression", "share", "error"), [("float16", 0.5, 1e-3), ("bfloat16", 0.5, 1e-2), ("int8", 0.3, 2e-2)]
)
def test_compression_saves_bytes_and_survives_outliers(remote, llama, monkeypatch, compression, share, error):
    hidden, received, on_output = states(2, 20), [], Hop._receive_output
    hidden[:, :, 5] *= 50
    monkeypatch.setattr(
        Hop, "_receive_output", lambda *args: (received.extend(args[2].tensors.values()), on_output(*args))
    )
    monkeypatch.setattr(remote.config, "compression", compression)
    output, expected = remote.transformer.h(hidden), local_blocks(llama, hidden)
    assert sum(len(raw.data) for raw in received) <= 2 * share * hidden.nbytes and output.dtype == torch.float32
    assert 0 < (output - expected)[..., 6:].norm() < error * expected[..., 6:].norm()
    remote.config.compression = "zip"
    with pytest.raises(tepals.InvalidRequestError, match="compression is 'zip'"):
        remote.transformer.h(hidden)
