"""`InferenceSession`, `RemoteSequential`, and conversations that `generate` continues."""

import pytest
import torch

import tepals
from tests.models import HIDDEN, LIMIT, assert_close, assert_same, exactly, local_blocks, local_model, states, tokens


def test_steps_that_cross_a_boundary_match_local(remote, llama):
    """Pages end at multiples of 16, chunks at 64, passes at 128, and attention groups at each power of two."""
    hidden = states(1, LIMIT)
    expected = local_blocks(llama, hidden)
    with remote.inference_session() as session:
        for boundary in (16, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096, LIMIT):
            session.step(hidden[:, session.position : boundary - 1])
            for length in range(1, 10):
                start = min(boundary - 1, LIMIT - length)
                session.position = start
                assert_close(session.step(hidden[:, start : start + length]), expected[:, start : start + length])
                session.step(hidden[:, session.position : boundary - 1])


def test_a_rewound_session_forgets_what_followed(remote, llama):
    first, second = states(2, 40), states(2, 5, seed=1)
    with remote.inference_session(max_length=40) as session:
        session.step(first)
        session.position = 17
        assert_close(session.step(second), local_blocks(llama, torch.cat([first[:, :17], second], 1))[:, 17:])
        session.position = 0
        assert_close(session.step(second[:1]), local_blocks(llama, second[:1]))


@pytest.mark.parametrize("replayed", [False, True])
def test_hypo_ids_reorder_the_rows(remote, llama, replayed):
    past = states(3, 15)
    with remote.inference_session() as session:
        session.step(past)
        for seed, order in enumerate([[2, 0, 0], [1, 1, 2, 0], [3, 0]], 1):
            new = states(len(order), 1, seed=seed)
            past = torch.cat([past[order], new], 1)
            assert_close(session.step(new, hypo_ids=torch.tensor(order)), local_blocks(llama, past)[:, -1:])
        session.position = 16
        if replayed:
            session.release()
        assert_close(session.step(past[:, 16:]), local_blocks(llama, past)[:, 16:])


@pytest.mark.parametrize("prompt_rows", [1, 2])
def test_prompts_are_added_before_each_block(remote, llama, prompt_rows):
    hidden, prompts = states(2, 50), states(8, prompt_rows, 40, seed=1)
    expected = local_blocks(llama, hidden, prompts=prompts)
    assert_close(remote.model.layers(hidden, prompts), expected)
    with remote.inference_session() as session:
        session.step(hidden[:, :45], prompts)
        session.release()
        assert_close(session.step(hidden[:, 45:]), expected[:, 45:])


def test_slices_run_their_own_blocks(steady, gpt2):
    config = tepals.AutoDistributedConfig.from_pretrained(gpt2, initial_peers=steady.address)
    blocks, hidden = tepals.RemoteSequential(config), states(2, 6)
    steady.managers.append(blocks.sequence_manager)
    assert (len(blocks), len(blocks[2:7]), [len(block) for block in blocks]) == (8, 5, [1] * 8)
    assert_close(blocks[2:7](hidden), local_blocks(gpt2, hidden, 2, 7))
    assert_close(blocks[2:7][-1](hidden), local_blocks(gpt2, hidden, 6, 7))
    with blocks[5:].inference_session(max_length=6) as session:
        outputs = [session.step(hidden[:, :4]), blocks[5:](hidden[:, 4:])]
        assert_close(torch.cat(outputs, 1), local_blocks(gpt2, hidden, 5))
    with pytest.raises(IndexError):
        blocks[8]


@pytest.mark.parametrize("mode", ["min_latency", "max_throughput"])
def test_make_sequence_names_servers_and_spans(steady, remote, mode):
    first, second = steady.llama_servers
    route = remote.model.layers.sequence_manager.make_sequence(1, 6, mode=mode)
    assert [(span.peer_id, span.start, span.end) for span in route] == [(first.id, 1, 4), (second.id, 4, 6)]


def test_the_log_is_safe_from_the_callers_tensors(remote, llama):
    hidden = states(1, 6)
    expected = local_blocks(llama, hidden)
    with remote.inference_session() as session:
        session.step(hidden[:, :5]).zero_()
        hidden[:, :5] = 0
        session.release()
        assert_close(session.step(hidden[:, 5:]), expected[:, 5:])


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda session: session.step(states(2, 7)), "Maximum length exceeded"),
        (lambda session: session.step(torch.zeros(2, 1, HIDDEN - 1)), "hidden size"),
        (lambda session: session.step(torch.zeros(2, 1, HIDDEN, dtype=torch.long)), "floats"),
        (lambda session: session.step(states(2, 1) * torch.inf), "NaN or infinity"),
        (lambda session: session.step(states(3, 1)), "holds 2 rows"),
        (lambda session: session.step([1.0]), "must be a tensor"),
        (lambda session: session.step(states(2, 1), hypo_ids=[0, 2]), "hypo_ids"),
        (lambda session: session.step(states(2, 1), states(7, 2, 1)), "Prompts"),
        (lambda session: setattr(session, "position", 5), "only move back"),
        (lambda session: setattr(session, "position", 1.5), "whole number"),
    ],
)
def test_a_refused_step_costs_the_session_nothing(remote, llama, misuse, cause):
    hidden = states(2, 10)
    with remote.inference_session(max_length=10) as session:
        session.step(hidden[:, :4])
        with pytest.raises(ValueError, match=cause):
            misuse(session)
        assert session.step(hidden[:, :0]).shape == (2, 0, HIDDEN)
        assert_close(session.step(hidden[:, 4:]), local_blocks(llama, hidden)[:, 4:])
    with pytest.raises(tepals.InvalidRequestError, match="closed"):
        session.step(hidden[:, :1])


@pytest.mark.parametrize("max_length", [10**9, 0, -1])
def test_an_impossible_max_length_is_refused(remote, max_length):
    with pytest.raises(tepals.InvalidRequestError, match=f"limit of {LIMIT}"):
        remote.inference_session(max_length=max_length)


def test_generate_continues_the_conversation(pair):
    remote, local = pair
    options = exactly(6, repetition_penalty=2.0)  # which must see the earlier calls' tokens
    question, follow_up = tokens(2, 5), tokens(2, 3, seed=1)
    with remote.inference_session() as session:
        assert remote.active_session is session
        parts = [remote.generate(question, **options), remote.generate(None, **options)]
        parts.append(remote.generate(follow_up, **options))
        assert_same(session.output_ids, torch.cat(parts, 1))
    assert remote.active_session is None
    assert [part.shape[1] for part in parts] == [11, 6, 9]
    expected = torch.cat([local.generate(question, **exactly(12, repetition_penalty=2.0)), follow_up], 1)
    assert_same(torch.cat(parts, 1), local.generate(expected, attention_mask=torch.ones_like(expected), **options))


def test_a_conversation_keeps_its_padding(pair):
    remote, local = pair
    ids, mask = tokens(2, 6), torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])
    more, more_mask = tokens(2, 3, seed=1), torch.tensor([[1, 1, 1], [0, 0, 1]])
    with remote.inference_session():
        first = remote.generate(ids, attention_mask=mask, **exactly(4))
        second = remote.generate(more, attention_mask=more_mask, **exactly(8))
    whole_mask = torch.cat([mask, torch.ones(2, 4, dtype=torch.long), more_mask], 1)
    assert_same(second, local.generate(torch.cat([first, more], 1), attention_mask=whole_mask, **exactly(8))[:, 10:])


def test_a_conversation_goes_on_from_the_beam_that_won(pair):
    remote, local = pair
    expected = torch.empty(2, 0, dtype=torch.long)
    with remote.inference_session() as session:
        for seed, options in enumerate([{"num_beams": 3}, {}, {"num_beams": 2}, {"num_beams": 4}]):
            turn = tokens(2, 3, seed=seed)
            remote.generate(turn, **exactly(7, **options))
            expected = local.generate(torch.cat([expected, turn], 1), **exactly(7, **options))
            assert_same(session.output_ids, expected)


@pytest.mark.parametrize("new", [0, 3])
def test_a_rewound_conversation_keeps_only_its_start(remote, local, new):
    turn = tokens(1, new, seed=1)
    with remote.inference_session() as session:
        first = remote.generate(tokens(1, 5), **exactly(10))
        session.position = 8
        second = remote.generate(turn if new else None, **exactly(10))
    assert_same(second, local.generate(torch.cat([first[:, :8], turn], 1), **exactly(10))[:, 8:])


@pytest.mark.parametrize("opening", ["forward", "embeddings"])
def test_generate_follows_tokens_that_it_never_saw(pair, opening):
    remote, local = pair
    ids = tokens(1, 8)
    expected = local.generate(ids, **exactly(12))
    with remote.inference_session():
        if opening == "forward":
            remote(ids[:, :5])
            first = remote.generate(ids[:, 5:], **exactly(6))[:, 3:]
        else:
            first = remote.generate(inputs_embeds=local.get_input_embeddings()(ids), **exactly(6))
        assert_same(torch.cat([first, remote.generate(None, **exactly(6))], 1), expected[:, 8:])


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}], ids=str)
def test_a_later_turn_may_use_another_mode(remote, local, options):
    with remote.inference_session() as session:
        first = remote.generate(tokens(1, 5), **exactly(4))
        remote.generate(first[:, :4], **exactly(8, **options))
        remote.generate(None, **exactly(4))
    assert_same(session.output_ids, local.generate(torch.cat([first, first[:, :4]], 1), **exactly(12)))


def test_each_small_rewind_counts(remote):
    with remote.inference_session() as session:
        remote.generate(tokens(1, 5), **exactly(5))
        for position, kept in [(9, 10), (8, 8), (7, 7), (1, 1), (0, 0)]:
            session.position = position
            assert session.output_ids.shape[1] == kept


@pytest.mark.parametrize("beams", [1, 3])
def test_forward_and_generate_take_turns(remote, local, beams):
    own, more = tokens(1, 1, seed=1), tokens(1, 2, seed=2)
    with remote.inference_session():
        fed = torch.cat([remote.generate(tokens(1, 5), **exactly(8, num_beams=beams))[:, :-1], own], 1)
        assert_close(remote(own).logits, local(fed).logits[:, -1:])
        with pytest.raises(tepals.InvalidRequestError, match="needs token ids"):
            remote.generate(None, **exactly(4))
        expected = local.generate(torch.cat([fed, more], 1), **exactly(4))
        assert_same(remote.generate(more, **exactly(4)), expected[:, -6:])


def test_padding_is_inferred_in_every_turn_and_cannot_change_once_cached(remote, local):
    more = tokens(2, 3, seed=1)
    more[0, :2] = 0
    with remote.inference_session() as session:
        first = remote.generate(tokens(2, 5), **exactly(3))
        assert_same(
            remote.generate(more, **exactly(6)), local.generate(torch.cat([first, more], 1), **exactly(6))[:, 8:]
        )
        with pytest.raises(tepals.InvalidRequestError, match="already cached"):
            remote(tokens(2, 1), attention_mask=torch.ones(2, session.position + 1))


def test_a_generate_that_raises_leaves_the_conversation_as_it_was(remote, local):
    with remote.inference_session(max_length=20):
        first = remote.generate(tokens(1, 5), **exactly(4))
        with pytest.raises(ValueError, match="Maximum length exceeded"):
            remote.generate(tokens(1, 2, seed=1), **exactly(50, num_beams=2))
        second = remote.generate(None, **exactly(4))
    assert_same(torch.cat([first, second], 1), local.generate(tokens(1, 5), **exactly(8)))


def test_a_chat_grows_to_the_models_limit(steady, gpt2):
    remote, local = steady.client(gpt2), local_model(gpt2)
    with remote.inference_session() as session:
        for seed in range(6):
            remote.generate(tokens(1, 95, seed=seed), **exactly(5))
        assert session.output_ids.shape[1] == local.config.n_positions
        assert_same(session.output_ids, local.generate(session.output_ids[:, :-5], **exactly(5)))
        with pytest.raises(ValueError, match=r"Maximum length exceeded.*600"):
            remote.generate(tokens(1, 1), **exactly(1))
