"""A draft that was embedded wrongly changes no result, but is computed in vain, and then again."""

import pytest
from transformers import CONFIG_MAPPING

from tepals.client.hf.forward import RemoteDecoder
from tepals.model.families import block_spec, tiny
from tests.families import words
from tests.models import assert_close


@pytest.mark.parametrize("family", block_spec._LAYOUTS)
def test_the_short_cut_gives_what_the_first_block_is_fed(family):
    scaled = {"embedding_multiplier": 12.0} if "granite" in family else {}
    model, ids = tiny.random_model(tiny.shrink(CONFIG_MAPPING[family](num_hidden_layers=2, **scaled))), words(1, 5)
    expected = model(ids, output_hidden_states=True).hidden_states[0]
    assert_close(RemoteDecoder.embed_tokens_at(model, ids[0].tolist(), 0), expected)
