import json
import os
import re

import pytest

import gpurt
from gpurt.llm import Model
from tests.emulator.processes import run_on
from tests.llm.checkpoints import write_checkpoint
from tests.support import CPU, CUDA, move_caches
from tests.support.packages import addend_of, load, variant, write_model, write_package


@pytest.fixture
def command(gpurt_says, tmp_path, monkeypatch):
    """Runs in a folder that holds `1.onnx` and `2.onnx`."""
    move_caches(monkeypatch, tmp_path / "cache", "llm", "assets")
    for addend in (1, 2):
        write_model(tmp_path / f"{addend}.onnx", addend)
    return gpurt_says


def picked(out):
    (name,) = re.findall(r"^\* +(\S+)", out, re.MULTILINE)
    assert f"picks {name}\n" in out
    return name


def test_build_show_and_verify(command):
    out, err = command("package build 1.onnx --arch sm_90 --cpu-model 2.onnx -o pkg")
    assert "model: cuda-sm_90, cuda, cpu\n" in out and "Compiling model for sm_90" in err
    assert (addend_of(gpurt.InferenceSession("pkg")), load("pkg", component="model")) == (1, 2)
    assert json.loads(command("package show pkg --as cpu --json")[0])["model"]["selected"] == "cpu"
    assert json.loads(command("package verify pkg --json")[0])["verified"]
    machines = {"sm_90": "cuda-sm_90", "sm_86": "cuda", "sm_120": "cuda", "cpu": "cpu"}
    assert {name: picked(command(f"package show pkg --as {name}")[0]) for name in machines} == machines
    assert re.search(
        r"cuda-sm_90 +CUDA\w+ +skipped +.*sm_90.*sm_120", command("package show pkg --as sm_120")[0]
    )
    assert picked(command("package show pkg")[0]).startswith("cuda")
    assert "ok  the variant 'cpu' of 'model' loads\n" in command("package verify pkg")[0]


@pytest.mark.sweep
def test_show_and_verify_need_no_gpu_or_cupy(command, tmp_path):
    command("package build 1.onnx --arch sm_80 -o pkg")
    code = f"""if True:
        import sys
        sys.modules.update(cupy=None, cuda=None, pynvml=None)
        from gpurt.cli import main
        package = {str(tmp_path / "pkg")!r}
        exit(main(["package", "show", package, "--as", "sm_86"]) or main(["package", "verify", package]))
    """
    result = run_on("--gpus 0 --driver missing", code)
    assert result.returncode == 0, result.stderr
    assert picked(result.stdout) == "cuda-sm_80"


def test_several_components(command):
    command("package build --component a=1.onnx --component b=1.onnx --cpu-model b=2.onnx -o pkg")
    assert [load("pkg", component=name) for name in "ab"] == [1, 2]


def test_names_are_shown_as_text(command, tmp_path):
    name = "\x1b[2J[bold]\n\u202e"
    write_package(tmp_path / "pkg", components={name: {"variants": {name: variant(), "b": variant(ep=name)}}})
    out, _ = command("package show pkg")
    assert out.replace("\n", "").isprintable() and out.count(r"\x1b[2J[bold]\n\u202e") == 5


def test_a_package_generates_like_its_source(command, tmp_path):
    source = write_checkpoint(tmp_path / "checkpoint")
    options = "Hi --provider cpu --max-tokens 8"
    expected, _ = command(f"generate checkpoint {options}")
    command("package build checkpoint --cpu-model checkpoint -o pkg")
    source.rename(tmp_path / "elsewhere")
    assert command(f"generate pkg {options}")[0] == expected
    assert "precision cannot be chosen" in command(f"generate pkg {options} --precision int4", 1)[1]
    assert "is a package already" in command("package build pkg -o again", 1)[1]

    with gpurt.ModelPackage.open("pkg") as package:
        package.remove_variant("model", "cuda")
        package.commit()
    assert Model("pkg").provider == CPU
    (tokenizer,) = {path.read_text() for path in tmp_path.glob("pkg/*/*/tokenizer_config.json")}
    for path in tmp_path.glob("pkg/*/*/tokenizer_config.json"):
        path.write_text(tokenizer.replace("assistant", "pirate"))
    assert "is damaged" in command(f"generate pkg {options}", 1)[1]


@pytest.mark.sweep
def test_a_compiled_variant_generates(command, tmp_path):
    write_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1)
    command("package build checkpoint --arch sm_90 -o pkg")
    ours, plain = Model("pkg"), Model("checkpoint")
    assert (ours.provider, ours.value_layout) == (CUDA, "BNHS")
    assert ours.generate("Hi", max_tokens=3).tokens == plain.generate("Hi", max_tokens=3).tokens


@pytest.mark.parametrize(
    ("flags", "files"),
    [("", 2), ("--embed -o out.onnx", 1), ("--weightless all --embed", 1)],
)
def test_compile(command, flags, files):
    out, _ = command(f"compile 2.onnx {flags}")
    path, needs = re.fullmatch(r"(\S+) needs (\S+)\n", out).groups()
    assert path == ("out.onnx" if "-o" in flags.split() else "2_ctx.onnx") and "arch=sm_" in needs
    assert len(os.listdir()) == 2 + files
    assert addend_of(gpurt.InferenceSession(path)) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("package build -o new", "either a MODEL"),
        ("package build 1.onnx --component a=1.onnx -o new", "either a MODEL"),
        ("package build --component 1.onnx -o new", "NAME=MODEL"),
        ("package build --component a=1.onnx --component a=2.onnx -o new", "twice"),
        ("package build --component a=1.onnx --component b=1.onnx --cpu-model 2.onnx -o new", "one of a, b"),
        ("package build 3.onnx -o new", "3.onnx does not exist"),
        ("package build ./pkg/a -o new", "name an ONNX file, such as pkg/a/model.onnx"),
        ("package build 1.onnx --arch 90 -o new", "'90'"),
        ("package build 1.onnx --precision int4 -o new", "precision"),
        ("package build 1.onnx -o .", "neither empty nor a package"),
        ("package show .", "manifest.json does not exist"),
        ("package show pkg --as sm_1", "sm_1"),
        ("package verify 1.onnx", "not a folder"),
        ("generate pkg Hi", "0 components with a tokenizer"),
        ("compile 3.onnx", "3.onnx"),
        ("compile pkg/manifest.json --arch sm_90", "not an ONNX model"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, line, cause):
    write_package(tmp_path / "pkg")
    out, err = command(line, 1)
    assert out == "" and err.count("gpurt: error: ") == 1 and cause in err.splitlines()[-1]
    assert not (tmp_path / "new").exists()
