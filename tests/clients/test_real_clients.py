"""Each client does its job under `gpurt exec`. The same program on onnxruntime is the oracle."""

import json
import os
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from PIL import Image, ImageDraw, ImageFont

from tests import emulator
from tests.clients.environments import python_for, without_onnxruntime
from tests.support import assert_same, zoo

pytestmark = pytest.mark.models

HERE = Path(__file__).parent
CHECKOUT, PROGRAMS = HERE.parent.parent, HERE / "programs"
TEXTS = [
    "A cat sits on the mat.",
    "A kitten is resting on a rug.",
    "Interest rates rose again in the spring.",
]


def launch(python, folder, *words, runtime, on_gpu=False):
    """Runs a program in `folder`, and gives the number of its processes that loaded the runtime."""
    folder.mkdir()
    command = ["-m", "gpurt", "exec", *words] if runtime == "gpurt" else list(words)
    is_emulated = on_gpu and emulator.installed()
    if is_emulated:
        command = ["-m", "tests.emulator", "--stats", "stats.json", *command]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE / "witness"), str(CHECKOUT)])}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # the clients are installed uncompiled, and are large
    subprocess.run([python, *command], cwd=folder, env=environment, check=True)
    assert not is_emulated or json.loads((folder / "stats.json").read_text())["kernel_launches"] > 50
    loaded = [path.suffix[1:] for path in folder.glob("[0-9]*.*")]
    assert set(loaded) == {runtime}
    return len(loaded)


@pytest.fixture
def agreed(tmp_path):
    """What a program saves under gpurt, once it is seen to be what it saves under onnxruntime."""

    def compare(client, program, *arguments, python=None, processes=1, **tolerances):
        words = [PROGRAMS / f"{program}_with_{client}.py", "results.npz", *arguments]
        on_cpu = ["cpu" if word == "cuda" else word for word in words]
        launch(python_for(client), tmp_path / "theirs", *on_cpu, runtime="onnxruntime")
        python = python or python_for(client)
        assert launch(python, tmp_path / "ours", *words, runtime="gpurt", on_gpu="cuda" in words) >= processes
        ours, theirs = (dict(np.load(tmp_path / side / "results.npz")) for side in ("ours", "theirs"))
        assert_same(list(ours.values()), list(theirs.values()), **tolerances)
        return ours

    return compare


def minilm():
    return snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", "onnx/model.onnx"])


def assert_cats_are_alike(embeddings):
    cat, kitten, rates = embeddings
    assert cat @ kitten > 0.5 > cat @ rates


def speech(folder, text, runtime, on_gpu=False):
    """Through piper's own command line, with no noise."""
    hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    options = ["--model", zoo.piper(), "--output-file", "speech.wav", "--noise-scale=0", "--noise-w-scale=0"]
    words = ["-m", "piper", *options, *(["--cuda"] if on_gpu else []), "--", text]
    launch(python_for("piper"), folder, *words, runtime=runtime, on_gpu=on_gpu)
    with wave.open(str(folder / "speech.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)


@pytest.mark.parametrize(
    ("text", "on_gpu"),
    [
        pytest.param("Hello there. This voice runs anywhere.", False, id="cpu", marks=pytest.mark.sample),
        pytest.param("Hi.", True, id="cuda"),
    ],
)
def test_piper_speaks(tmp_path, text, on_gpu):
    ours = speech(tmp_path / "ours", text, "gpurt", on_gpu)
    assert_same([ours], [speech(tmp_path / "theirs", text, "onnxruntime")], atol=1e-3)
    assert ours.size > 4000 and ours.std() > 0.03


@pytest.mark.parametrize("where", ["cpu", pytest.param("workers", marks=pytest.mark.sample), "cuda"])
def test_fastembed_embeds(agreed, where):
    processes = 3 if where == "workers" else 1
    results = agreed("fastembed", "embed", minilm(), where, *TEXTS, processes=processes, atol=1e-5)
    assert_cats_are_alike(results["embeddings"])


def test_sentence_transformers_embeds(agreed):
    assert_cats_are_alike(agreed("sentence_transformers", "embed", minilm(), *TEXTS, atol=1e-5)["embeddings"])


@pytest.mark.parametrize("is_installed", [True, False], ids=["beside onnxruntime", "without it"])
def test_optimum_generates(agreed, tmp_path, is_installed):
    python = None if is_installed else without_onnxruntime(python_for("optimum"), tmp_path / "environment")
    results = agreed("optimum", "generate", zoo.gpt2().parent, python=python, atol=1e-3)
    assert (
        results["bound_text"]
        == results["plain_text"]
        == "The capital of France is the capital of the French Republic"
    )


def test_optimum_exports_and_quantizes_with_the_real_tools(agreed):
    results = agreed("optimum", "export", "sentence-transformers/all-MiniLM-L6-v2", atol=1e-4)
    assert results["features"].shape == (1, 4, 384) and results["quantized_size"] < 30e6


@pytest.mark.parametrize(
    ("where", "lines", "size"),
    [("cpu", ["Invoice 2041", "Total due: 87.50"], (320, 128)), ("cuda", ["Total 87"], (160, 64))],
    ids=["cpu", "cuda"],
)
def test_rapidocr_reads(agreed, tmp_path, where, lines, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((16, 14), "\n".join(lines), "black", ImageFont.load_default(30), spacing=28)
    image.save(tmp_path / "page.png")
    results = agreed("rapidocr", "read", tmp_path / "page.png", where, str(size[1]), atol=1e-4)
    assert list(results["texts"]) == lines


def test_silero_vad_finds_speech(agreed, tmp_path):
    spoken = speech(tmp_path / "voice", "Is anybody there?", "onnxruntime")
    spoken = np.interp(np.arange(0, spoken.size, 22_050 / 16_000), np.arange(spoken.size), spoken)
    silence = np.zeros(16_000)
    np.save(tmp_path / "recording.npy", np.float32([*silence, *spoken, *silence, *spoken]))
    spans = agreed("silero_vad", "listen", tmp_path / "recording.npy", atol=1e-4)["spans"]
    np.testing.assert_allclose(spans[:, 0], [16_000, 32_000 + spoken.size], atol=3000)
