"""A writer that is interrupted or killed leaves the old files or the new, and the next one clears up."""

import itertools
import os
import signal
import sys

import numpy as np
import onnx
import pytest

import gpurt
from gpurt import drafts
from gpurt.cli import main
from gpurt.package import atomic_write
from tests.compiled.support import assert_is_the_layer, compiler_for, layer, load, save
from tests.robustness.interrupts import interrupted
from tests.support import CPU, parse_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

LAYOUTS = {"a file": ["model"], "two files": ["model", "weights"], "a folder": ["out/1", "out/2"]}


def write(folder, names, text):
    with drafts.drafting(folder / "out") as draft:
        for name in names:
            (draft.new / name).parent.mkdir(exist_ok=True)
            (draft.new / name).write_text(text)
        draft.publish(replaces_folders=True)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def in_a_child(action):
    if not (child := os.fork()):
        try:
            action()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed(action, point):
    """Just before that change to the disk."""
    count = itertools.count()

    def doomed(call):
        return lambda *given, **named: os._exit(9) if next(count) == point else call(*given, **named)

    def run():
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            setattr(os, name, doomed(getattr(os, name)))
        action()

    return in_a_child(run) == 9


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", ["killed", pytest.param("interrupted", marks=pytest.mark.sweep)])
def test_the_old_files_or_the_new(tmp_path, layout, way):
    names, outcomes = LAYOUTS[layout], set()
    stop = killed if way == "killed" else lambda *given: interrupted(*given, ["gpurt/drafts.py"]) is not None
    for point in itertools.count(0, 1 if way == "killed" else 3):
        write(tmp_path, names, "old")
        if not stop(lambda: write(tmp_path, names, "new"), point):
            break
        visible = {text for name, text in contents(tmp_path).items() if name in names}
        assert len(visible) <= 1
        drafts.sweep(tmp_path)
        found = contents(tmp_path)
        assert found in (dict.fromkeys(names, "old"), dict.fromkeys(names, "new"))
        outcomes.add(found[names[0]])
    assert outcomes == {"old", "new"}


def test_the_draft_of_a_live_writer_stays(tmp_path):
    with drafts.drafting(tmp_path / "slow") as draft:
        (draft.new / "slow").write_text("1")
        write(tmp_path, ["quick"], "2")
        draft.publish()
    assert contents(tmp_path) == {"slow": "1", "quick": "2"}


@pytest.mark.parametrize("drafting", [drafts.drafting, atomic_write.drafting])
def test_a_forked_child_that_exits_leaves_its_parents_draft(tmp_path, drafting):
    parent = os.getpid()
    try:
        with drafting(tmp_path / "out"):
            before = set(tmp_path.rglob("*"))
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            assert set(tmp_path.rglob("*")) == before
    finally:
        if os.getpid() != parent:
            os._exit(0)


def test_files_that_only_look_like_a_draft_stay(tmp_path):
    (tmp_path / ".notes-gpurt-draft-1").mkdir()
    mine = {".notes-gpurt-draft-1/text": "mine", ".notes-gpurt-draft-1.lock": "mine"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    drafts.sweep(tmp_path)
    assert contents(tmp_path) == mine


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(gpurt.Fail, match="is a device or a pipe"):
        gpurt.InferenceSession(
            layer().SerializeToString(), gpurt.SessionOptions(optimized_model_filepath=str(pipe)), [CPU]
        )
    assert pipe.is_fifo()


def test_a_folder_is_not_replaced_unasked(tmp_path):
    write(tmp_path, ["model_ctx_cuda_0.bin/mine"], "kept")
    with pytest.raises(gpurt.Fail, match="is a folder"):
        compiler_for(save(layer(), tmp_path)).compile_to_file()
    assert (tmp_path / "model_ctx_cuda_0.bin/mine").read_text() == "kept"


def test_sigterm_clears_the_draft_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "sync", lambda _: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(["compile", str(save(layer(), tmp_path))])
    assert os.listdir(tmp_path) == ["model.onnx"]
    assert signal.getsignal(signal.SIGTERM) == before


def test_the_next_compilation_clears_a_killed_writers_draft(tmp_path):
    assert killed(lambda: write(tmp_path, ["weights"], "large"), 4)
    compiler_for(save(layer(), tmp_path)).compile_to_file()
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model_ctx.onnx", "model_ctx_cuda_0.bin"]
    assert_is_the_layer(load(tmp_path / "model_ctx.onnx"))


def test_a_killed_builds_draft_goes_even_if_its_package_is_made_by_hand(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    assert killed(lambda: gpurt.build_package(tmp_path / "model.onnx", tmp_path / "out"), 8)
    (tmp_path / "out").mkdir()
    gpurt.build_package(tmp_path / "model.onnx", tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "out"]


def test_a_forked_child_writes_a_profile_of_its_own(tmp_path):
    options = gpurt.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    model = parse_model("g (float[1] x) => (y) { y = Neg(x) }").SerializeToString()
    ours = gpurt.InferenceSession(model, options, [CPU])
    in_a_child(lambda: (ours.run(None, {"x": np.float32([1])}), ours.end_profiling()))
    ours.end_profiling()
    assert sorted("model_run" in text for text in contents(tmp_path).values()) == [False, True]
