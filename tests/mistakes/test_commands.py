"""Each likely mistake on the command line gets one line, with the cause and a next step that works."""

import json
import os
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpurt
from tests.llm.checkpoints import write_checkpoint
from tests.mistakes.conftest import LFS_POINTER, UNARY, model

# The command, what its error says, and the command that following it leads to. `{}` is the pattern's group.
MISTAKES = [
    ("run txet.onnx", r"does not exist\. Did you mean (\S+)\?", "run {}"),
    ("run image", r"does not exist\. Did you mean (\S+)\?", "run {}"),
    ("run models/text.onnx", r"Check the path, which is relative to (\S+)", "run {}/text.onnx"),
    ("run google/vit", r"on the Hugging Face Hub, `hf download google/vit ", None),
    ("run https://example.invalid/model.onnx", "download it first", None),
    ("run repo", r"is a folder.*Name an ONNX file in it, such as (\S+)", "run {}"),
    ("run checkpoint", "holds a checkpoint.*optimum-cli export onnx --model checkpoint", None),
    ("run empty", "Name a .onnx file; this folder holds none", None),
    ("run lfs.onnx", "Git LFS pointer.*`git lfs pull`", None),
    ("run page.onnx", "a web page.*/resolve/", None),
    ("run nothing.onnx", "it is empty. Export or download it again", None),
    ("run cut.onnx", "truncated file. Export or download it again", None),
    ("run model.pt", "PyTorch.*`torch.onnx.export`", None),
    ("run model.safetensors", "safetensors weights.*`gpurt generate`", None),
    ("run model.gguf", "GGUF.*`gpurt generate`", None),
    ("run model.ort", ".ort format; give gpurt the .onnx model", None),
    ("run split.data", "name the .onnx file beside it", "run split.onnx"),
    ("run alone.onnx", "alone.data, which holds the weight 'table', does not exist.*download it too", None),
    ("run unpulled.onnx", "unpulled.data.*Git LFS pointer", None),
    ("run future.onnx", r"^gpurt: error: Relu node.*opset 99 is newer.*export with opset \d+ or lower", None),
    ("run gelu13.onnx", r"Export the model with opset (\d+) or later", "run gelu{}.onnx"),
    ("run mixed.onnx", "must have one type.*lacks a Cast.*use_symbolic_shape_infer=False", None),
    ("check text.onnx --against lfs.onnx", "Git LFS pointer", None),
    ("check text.onnx --against repo", r"a folder.*such as (\S+)", "check text.onnx --against {}"),
    ("check image.onnx -i nhwc.npy --reduce bug.onnx", "Put the channels first", None),
    ("run text.onnx --shape input_ids=1,3 --shape mask=1,3 --dim seq=4", "'seq' 3.*leave one of them", None),
    ("run image.onnx --dim batch=1000000000000", "Unable to allocate.*try smaller sizes", None),
    ("run custom.onnx", "com.example::Softsign is not a known operator.*`--plugin FILE`", None),
    ("run image.onnx -i nhcw.npy", r"No such file or directory\. Did you mean nhwc.npy\?", None),
    ("run image.onnx -i nhwc.npy", r"Put the channels first, as `x.transpose\(0, 3, 1, 2\)`", None),
    ("run text.onnx -i input_ids=ids.npy", r"\(found 500\).*100 rows.*the model's own tokenizer", None),
    ("run text.onnx --dim seq=20", r"\[1, 20\].*other sizes with --dim", "run text.onnx --dim seq=16"),
    ("run text.onnx --dim bach=2", r"did you mean '(\w+)'", "run text.onnx --dim {}=2"),
    ("run text.onnx --shape input_ids=1,3 --shape mask=1,4", "Make 'seq' one size: it is 3 in", None),
    ("run text.onnx -o out.npy", r"write (-o \S+)", "run text.onnx {}"),
    ("run text.onnx -o new/out.npz", "folder new does not exist; create it first", None),
    ("run text.onnx --profile new/run", "folder new does not exist; create it first", None),
    ("run text.onnx --config session.disable_cpu_ep_fallback=1", "remove that entry", "run text.onnx"),
    ("compile repo --arch sm_90", r"such as repo/onnx/model.onnx", None),
    ("compile text.onnx --arch H100", "sm_90 for an H100", None),
    ("compile text.onnx --arch sm_90 --option use_tf32=yes", "error: use_tf32 must be '1' or '0'", None),
    ("compile text.onnx --provider cpu", "leave out --provider", None),
    ("package build lfs.onnx -o out", "Git LFS pointer", None),
    ("package build unpulled.onnx -o out", "Git LFS pointer", None),
    ("package build repo -o out", r"name an ONNX file, such as (\S+)", "package build {} -o out"),
    ("package build text.onnx -o repo", "neither empty nor a package.*Name a new folder", None),
    ("package show text.onnx", "`gpurt package build MODEL -o FOLDER`", None),
    ("generate model.gguf hi", "GGUF.*Hub name of the checkpoint", None),
    ("generate empty hi", "holds no model.*a language model's checkpoint", None),
    ("generate checkpoint hi --top-p 2", "error: --top-p must be above 0", None),
    ("generate checkpoint hi --temperature -1", "error: --temperature must be 0 or more", None),
    ("run text.onnx --provider cuda", "no NVIDIA GPU.*leave out --provider", "run text.onnx"),
    ("run text.onnx --option use_tf32=1", "no NVIDIA GPU.*leave out --option", "run text.onnx"),
    ("tune text.onnx", "no NVIDIA GPU.*on a machine with one, with --out FILE", None),
    ("compile text.onnx", "no NVIDIA GPU.*as in --arch sm_90", None),
]
BAD_ARGUMENTS = [
    ("benchmark text.onnx", r"did you mean 'bench'", None),
    ("text.onnx", "choose from (run), bench", "{} text.onnx"),
    ("cache show kernel", r"did you mean '(kernels)'", None),
    ("run text.onnx --dims seq=2", r"did you mean (\S+)\?.*`gpurt run --help`", "run text.onnx {} seq=2"),
    ("bench text.onnx --dim seq=long", "'long' is neither a whole number nor another --dim", None),
    ("generate checkpoint hello there", "quote text that has spaces", None),
    ("run text.onnx --fp16", "did you mean --option use_float16=1", None),
    ("run text.onnx --provider cup", "choose from cuda, (cpu)", "run text.onnx --provider {}"),
    (
        "run text.onnx --provider TensorrtExecutionProvider",
        "choose from cuda, (cpu)",
        "run text.onnx --provider {}",
    ),
]


def make_and_mend(gpurt_says, mistake, status, pattern, mended):
    out, err = gpurt_says(mistake, status)
    error = err.splitlines()[-1]
    assert not out and error.startswith("gpurt: error: ") and "Errno" not in error
    found = re.search(pattern, error)
    assert found, error
    if mended:
        gpurt_says(mended.format(*found.groups()))


@pytest.mark.parametrize(("mistake", "pattern", "mended"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_a_mistake(gpurt_says, mistake, pattern, mended):
    make_and_mend(gpurt_says, mistake, 1, pattern, mended)


@pytest.mark.parametrize(("mistake", "pattern", "mended"), BAD_ARGUMENTS)
def test_a_bad_argument(gpurt_says, mistake, pattern, mended):
    make_and_mend(gpurt_says, mistake, 2, pattern, mended)


def test_inputs_that_cannot_be_drawn_can_be_given(gpurt_says):
    onnx.save(
        model("(string[n] s, seq(float[2]) q) => (t, n) { t = Identity(s)  n = SequenceLength(q) }"), "m.onnx"
    )
    assert "np.save(FILE, ['some', 'text'])" in gpurt_says("run m.onnx", 1)[1]
    np.save("s.npy", ["some", "text"])
    assert "from_list(arrays)" in gpurt_says("run m.onnx -i s.npy", 1)[1]
    Path("q.pb").write_bytes(onnx.numpy_helper.from_list([np.ones(2, np.float32)]).SerializeToString())
    gpurt_says("run m.onnx -i s.npy -i q.pb")


def test_a_source_and_its_quantized_model_in_the_wrong_order(gpurt_says):
    nodes = "q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero)"
    onnx.save(model(f"(float[n] x) => (float[n] y) {{ {nodes} }}"), "int8.onnx")
    onnx.save(model(UNARY.format("Identity")), "float.onnx")
    assert "swap them" in gpurt_says("check float.onnx --against int8.onnx", 1)[1]
    assert "swap them" not in gpurt_says("check int8.onnx --against float.onnx")[1]


@pytest.mark.sweep
def test_a_failure_that_is_reduced_speaks_of_flags(gpurt_says):
    assert "`--plugin FILE`" in gpurt_says("check custom.onnx --reduce bug.onnx", 1)[0]
    assert "the weight 'weight'" not in gpurt_says("check alone.onnx --reduce other.onnx", 1)[1]


def test_weights_that_were_left_behind_can_follow(gpurt_says):
    shutil.copy("split.data", "alone.data")
    gpurt_says("run alone.onnx")


def test_the_mistakes_with_a_language_model(gpurt_says, tmp_path, monkeypatch):
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "llama")
    line = f"generate llama '{'word ' * 9}' --max-tokens 1 --context-length"
    make_and_mend(gpurt_says, f"{line} 16", 1, r"--context-length may be up to (\d+)", line + " {}")
    (folder / "tokenizer.json").unlink()
    make_and_mend(gpurt_says, f"{line} 99", 1, "has no tokenizer.json; copy it from the original", None)
    (folder / "model.safetensors").write_text(LFS_POINTER)
    make_and_mend(gpurt_says, f"{line} 99", 1, "model.safetensors.*Git LFS pointer", None)


def test_a_port_in_use(gpurt_says):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistake = f"serve checkpoint --port {taken.getsockname()[1]}"
        make_and_mend(gpurt_says, mistake, 1, "in use; give another --port", None)


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="it needs a folder that not even root can write")
def test_an_output_that_cannot_be_written(gpurt_says):
    make_and_mend(
        gpurt_says, "run text.onnx -o /proc/out.npz", 1, "cannot write /proc/out.npz.*choose a", None
    )


@pytest.mark.parametrize(
    "line", ["run text.onnx", "package build text.onnx -o out", "cache show assets", "package verify built"]
)
def test_json_is_all_of_the_output_and_no_bar_reaches_a_pipe(gpurt_says, line):
    gpurt.build_package("text.onnx", "built")
    out, err = gpurt_says(f"{line} --json")
    assert json.loads(out) and "\r" not in err
