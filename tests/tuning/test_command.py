"""`gpurt tune`, and compiled models that were built with its results."""

import json

import numpy as np
import onnx
import pytest

from tests.compiled.support import load
from tests.spatial.networks import Net
from tests.support import assert_same, oracle_session, parse_model
from tests.tuning.support import ESTIMATE, LAYER, LIBRARY, ROWS, Planted, open_session, tuned_choice

TUNE = f"tune model.onnx --shape x=1,{ROWS},64"


@pytest.fixture(autouse=True)
def model(tmp_path):
    onnx.save(LAYER.model(), tmp_path / "model.onnx")


def test_it_tries_everything_again_and_prints_the_gains(gpurt_says, clock, plant):
    for _ in range(5):
        variant = Planted()
        variant.name = f"planted{_}"
        plant(variant)
    assert LIBRARY not in tuned_choice().microseconds
    clock.times[LIBRARY] = [25]
    out, err = gpurt_says(TUNE)
    heading, row, total = (line.split() for line in out.splitlines())
    assert (heading[0], row[:5], total[:3]) == ("uses", ["1", "100.0", "25.0", "4.00", LIBRARY], row[1:4])
    assert not err  # no progress bar in a pipe
    choice = tuned_choice()
    assert choice.chosen == LIBRARY and set(choice.microseconds) == set(choice.candidates)


def test_its_report_as_json(gpurt_says, clock):
    clock.times[LIBRARY] = [25]
    report = json.loads(gpurt_says(f"{TUNE} --json")[0])
    assert (report["default_microseconds"], report["tuned_microseconds"]) == (100, 25)
    assert [problem["chosen"] for problem in report["problems"]] == [LIBRARY]


def test_a_model_with_nothing_to_tune_still_gives_a_file(gpurt_says, tmp_path):
    onnx.save(parse_model("g (float[4] x) => (float[4] y) { y = Neg(x) }"), "plain.onnx")
    assert "Nothing was timed" in gpurt_says("tune plain.onnx --out tuned.json")[0]
    assert json.loads((tmp_path / "tuned.json").read_text()) == {}


def test_what_it_refuses(gpurt_says, tmp_path):
    assert "only the CUDA provider" in gpurt_says(f"{TUNE} --provider cpu", 1)[1]
    assert "cannot be read" in gpurt_says(f"{TUNE} --out model.onnx", 1)[1]
    assert onnx.load(tmp_path / "model.onnx") == LAYER.model()


@pytest.mark.parametrize("through", ["cache", "file"])
def test_a_compiled_model_carries_the_tuned_choices(gpurt_says, clock, tmp_path, forbid_nvrtc, through):
    clock.times[LIBRARY] = [25]
    gpurt_says(TUNE + " --out tuned.json" * (through == "file"))
    gpurt_says(
        "compile model.onnx -o out.onnx --arch sm_90" + " --tuning-file tuned.json" * (through == "file")
    )
    forbid_nvrtc()
    clock.timed.clear()
    assert tuned_choice(load(tmp_path / "out.onnx")).chosen == LIBRARY and not clock.timed


def test_a_compiled_model_checks_and_times_the_kernels_that_it_holds(
    gpurt_says, clock, tmp_path, forbid_nvrtc
):
    gpurt_says("compile model.onnx -o out.onnx --arch sm_90")
    forbid_nvrtc()
    clock.times[LIBRARY] = [25]
    choice = tuned_choice(load(tmp_path / "out.onnx"))
    assert choice.chosen == LIBRARY and ESTIMATE in choice.microseconds


@pytest.mark.sweep
def test_tuned_choices_at_sizes_that_compiling_does_not_try_are_carried_too(
    gpurt_says, tmp_path, forbid_nvrtc
):
    net = Net(np.float16)
    model = net.model((None, 16, 7, 9), net.conv("x", 16, 16, 3))
    onnx.save(model, tmp_path / "conv.onnx")
    feeds, session = {"x": np.ones((3, 16, 7, 9), np.float16)}, open_session(model, tuning="0")
    session.run(None, feeds)
    (choice,) = session.explain().plans[0].choices
    (tmp_path / "tuned.json").write_text(json.dumps({choice.problem: choice.candidates[-1]}))
    gpurt_says("compile conv.onnx -o out.onnx --arch sm_90 --tuning-file tuned.json")
    forbid_nvrtc()
    compiled = load(tmp_path / "out.onnx")
    assert_same(compiled.run(None, feeds), oracle_session(model).run(None, feeds), rtol=0, atol=0.01)
    assert compiled.explain().plans[0].choices[0].chosen == choice.candidates[-1] != choice.chosen
