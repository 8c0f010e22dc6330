"""Checkpoints become ONNX models with the same logits, are cached safely, or are refused."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import gpurt
from gpurt.llm import ModelError, UnsupportedModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.checkpoint import Checkpoint
from gpurt.llm.writer.convert import convert
from tests.llm.checkpoints import CONFIG, edit_json, seeded_tensors, write_checkpoint
from tests.llm.graphs import prompt_logits
from tests.llm.reference import Reference
from tests.robustness.damage import DAMAGE, damage_all

IDS = list(range(3, 260, 11))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def converted(folder, precision="float32"):
    return convert(ModelFiles(folder), precision, "cpu") / "model.onnx"


def assert_converts_exactly(folder, runtime=onnxruntime):
    logits = prompt_logits(runtime, converted(folder), IDS)
    np.testing.assert_allclose(logits, Reference(folder).logits(IDS), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"shards": 3}, {"tie_word_embeddings": True}, {"model_type": "qwen2"}, {"head_dim": 32}],
    ids=str,
)
def test_logits(tmp_path, settings):
    assert_converts_exactly(write_checkpoint(tmp_path / "model", **settings))


def test_qwen3_logits(tmp_path):
    # onnxruntime's CPU provider refuses the Q and K norms as inputs of the attention node.
    assert_converts_exactly(write_checkpoint(tmp_path / "model", model_type="qwen3"), gpurt)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_stored_types(tmp_path, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in seeded_tensors(CONFIG).items()}
    assert_converts_exactly(write_checkpoint(tmp_path / "model", tensors))


@pytest.mark.parametrize("stored", ["head only", "two copies", "two that differ"])
def test_tied_embeddings_as_they_are_stored(tmp_path, stored):
    tensors = seeded_tensors(CONFIG)
    if stored == "head only":
        del tensors[EMBEDDING]
    if stored == "two copies":
        tensors[HEAD] = tensors[EMBEDDING].copy()
    assert_converts_exactly(write_checkpoint(tmp_path / "model", tensors, tie_word_embeddings=True))


def test_the_cache_serves_each_precision_again(checkpoint):
    first = converted(checkpoint)
    written = first.stat().st_mtime_ns
    assert converted(checkpoint, "int4") != first
    assert converted(checkpoint).stat().st_mtime_ns == written


def test_new_weights_replace_the_old_even_with_the_same_size_and_date(checkpoint):
    old, weights = converted(checkpoint), checkpoint / "model.safetensors"
    before = weights.stat()
    write_checkpoint(checkpoint, seed=1)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_converts_exactly(checkpoint)
    assert not old.exists()


def test_a_new_config_is_converted_again(checkpoint):
    converted(checkpoint)
    edit_json(checkpoint / "config.json", rope_theta=50)
    assert_converts_exactly(checkpoint)


def test_a_new_writer_converts_again(checkpoint, monkeypatch):
    old = converted(checkpoint)
    monkeypatch.setattr("gpurt.llm.writer.convert._writer_source", lambda: [b"another version"])
    assert converted(checkpoint) != old


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "genai_config.json", "all"])
def test_a_damaged_entry_is_converted_again(checkpoint, conversions, name, kind):
    entry = converted(checkpoint).parent
    sound = {path: path.read_bytes() for path in entry.iterdir() if path.name != "receipt"}
    damage_all(conversions, kind) if name == "all" else DAMAGE[kind](entry / name)
    assert converted(checkpoint).parent == entry
    assert {path: path.read_bytes() for path in sound} == sound


@pytest.mark.parametrize("kind", ["truncated", "retrained"])
def test_a_checkpoint_that_changes_during_its_conversion(checkpoint, conversions, monkeypatch, kind):
    read = Checkpoint._read

    def read_and_change(*arguments):
        tensor = read(*arguments)
        DAMAGE[kind](checkpoint / "model.safetensors") if kind in DAMAGE else write_checkpoint(
            checkpoint, seed=1
        )
        return tensor

    monkeypatch.setattr(Checkpoint, "_read", read_and_change)
    with pytest.raises(ModelError, match=r"model\.safetensors (changed|is truncated)"):
        converted(checkpoint)
    assert not list(conversions.glob("*/*"))


def test_two_processes_get_one_whole_model(checkpoint, conversions):
    script = (
        "import sys; from gpurt.llm.files import ModelFiles; from gpurt.llm.writer.convert import convert\n"
        "print(flush=True); input(); print(convert(ModelFiles(sys.argv[1]), 'float32', 'cpu'))"
    )
    environment = os.environ | {"GPURT_CACHE_DIR": str(conversions.parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    processes = [subprocess.Popen([sys.executable, "-c", script, checkpoint], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # both are ready, so they start together
        print(file=process.stdin, flush=True)
    assert {process.communicate()[0].strip() for process in processes} == {str(converted(checkpoint).parent)}
    assert_converts_exactly(checkpoint)


def test_an_unwritable_cache_names_the_cure(checkpoint, conversions):
    conversions.parent.write_text("a file where the folder should be")
    with pytest.raises(ModelError, match="GPURT_CACHE_DIR"):
        converted(checkpoint)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"head_dim": 40}, "head size"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_builders_command(checkpoint, settings, cause):
    edit_json(checkpoint / "config.json", **settings)
    with pytest.raises(UnsupportedModelError, match=cause) as caught:
        converted(checkpoint)
    assert f"python -m onnxruntime_genai.models.builder -i {checkpoint} -p fp32 -e cpu" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": None}, "does not give 'hidden_size'"),
        ({"rope_theta": None}, "does not give 'rope_theta'"),
        ({"tie_word_embeddings": "false"}, "'tie_word_embeddings' should be of type bool"),
        ({"num_attention_heads": 0}, "'num_attention_heads' must be positive"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(96, 64\)"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
    ],
)
def test_a_wrong_config_leaves_nothing_in_the_cache(checkpoint, conversions, settings, cause):
    edit_json(checkpoint / "config.json", **settings)
    with pytest.raises(ModelError, match=cause):
        converted(checkpoint)
    assert not list(conversions.glob("*/*"))


@pytest.mark.parametrize("precision", ["float16", "int4"])
def test_weights_beyond_float16_are_refused(tmp_path, precision):
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in seeded_tensors(CONFIG).items()}
    tensors[HEAD][0, 0] = 1e7
    with pytest.raises(ModelError, match="too large for float16"):
        convert(ModelFiles(write_checkpoint(tmp_path / "model", tensors)), precision, "cuda")


def test_integer_weights_are_refused(tmp_path):
    tensors = seeded_tensors(CONFIG) | {HEAD: np.zeros((264, 64), np.int8)}
    with pytest.raises(UnsupportedModelError, match="stored as I8"):
        converted(write_checkpoint(tmp_path / "model", tensors))


def test_an_index_cannot_point_outside_its_folder(tmp_path, checkpoint):
    folder = write_checkpoint(tmp_path / "sharded", shards=2)
    edit_json(folder / "model.safetensors.index.json", weight_map={HEAD: "../checkpoint/model.safetensors"})
    with pytest.raises(ModelError, match="not a plain file name"):
        converted(folder)
