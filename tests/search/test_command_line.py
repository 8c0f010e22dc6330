"""The commands make up valid inputs for a search."""

import onnx
import pytest

from tests.cli.conftest import gpurt_says  # noqa: F401
from tests.search.cases import SCORED, beam_feeds, gpt2, whisper, whisper_feeds


@pytest.mark.parametrize("family", ["gpt2", "whisper"])
def test_run_and_check_need_no_inputs(gpurt_says, family):  # noqa: F811
    settings = {"repetition_penalty": 1.0}
    if family == "gpt2":
        onnx.save(gpt2("BeamSearch", beam_feeds(**settings), SCORED), "model.onnx")
    else:
        onnx.save(whisper(whisper_feeds(**settings)), "model.onnx")
    assert "[1, 1, 9]" in gpurt_says("run model.onnx --provider cpu")[0]
    assert gpurt_says("check model.onnx --provider cpu")[0].count("agrees") == 2
