"""A compiled model that holds a search needs no compiler, whatever its settings."""

import pytest

from tests.compiled.conftest import forbid_nvrtc  # noqa: F401
from tests.compiled.support import embedded, load
from tests.search.cases import SCORED, beam_feeds, gpt2, whisper, whisper_feeds
from tests.support import assert_same, oracle_session

pytestmark = [pytest.mark.emulated, pytest.mark.sweep]

SETTINGS = [
    {"repetition_penalty": 1.0},
    {"repetition_penalty": 1.3, "min_length": 9, "num_beams": 5, "max_length": 20},
    {"repetition_penalty": 1.0, "num_beams": 1, "num_return_sequences": 1, "min_length": 7},
]


@pytest.mark.parametrize("family", ["gpt2", "whisper"])
def test_a_beam_search(family, forbid_nvrtc):  # noqa: F811
    feeds = [(beam_feeds if family == "gpt2" else whisper_feeds)(**each) for each in SETTINGS]
    feeds[-1]["input_ids"] = feeds[-1]["input_ids"][:1]
    model = gpt2("BeamSearch", feeds[0], SCORED) if family == "gpt2" else whisper(feeds[0])
    compiled, oracle = embedded(model), oracle_session(model)
    forbid_nvrtc()
    ours = load(compiled)
    for each in feeds:
        assert_same(ours.run(None, each), oracle.run(None, each), atol=1e-4)
