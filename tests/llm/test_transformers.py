"""Tiny seeded checkpoints, made, saved and run by transformers."""

import json

import numpy as np
import pytest

import gpurt
from gpurt.llm import Model
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.convert import convert
from tests.llm.checkpoints import edit_json, write_tokenizer
from tests.llm.graphs import CPU, prompt_logits

pytestmark = [pytest.mark.oracles, pytest.mark.sample]

IDS = np.random.default_rng(0).integers(0, 264, 70).tolist()
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 264,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
YARN_ROPE = {"rope_type": "yarn", **SCALED}
TUNED_YARN_ROPE = YARN_ROPE | {"attention_factor": 1.3, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 32}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 99.0}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN_ROPE}),
    "qwen2-yarn-null": ("qwen2", {"rope_parameters": YARN_ROPE | {"truncate": None, "factor": None}}),
    "qwen2-window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 1e-2}),
    "qwen3-tuned-yarn": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": TUNED_YARN_ROPE, "attention_bias": True},
    ),
}


def save_model(folder, name, weights=lambda tensor: tensor):
    """Saves the model in shards, and returns it."""
    import torch
    import transformers

    family, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for key, tensor in model.named_parameters():  # the default of zero biases and unit gains hides mistakes
        tensor.copy_(weights(tensor.normal_(float("norm" in key), tensor.shape[-1] ** -0.5)))
    model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    write_tokenizer(folder)
    return model


def expected_logits(model, ids=IDS):
    import torch

    return model(torch.tensor([ids])).logits[0].numpy()


def converted_logits(folder, precision, provider=CPU):
    path = convert(ModelFiles(folder), precision, "cpu" if provider == CPU else "cuda") / "model.onnx"
    return prompt_logits(gpurt, path, IDS, provider)


def respell_for_version_4(path):
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = (
        None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type"), **rope}
    )
    config.pop("layer_types", None)
    path.write_text(json.dumps(config))


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("name", MODELS)
def test_logits(tmp_path, name, version):
    model = save_model(tmp_path, name)
    if version == 4:
        respell_for_version_4(tmp_path / "config.json")
    np.testing.assert_allclose(converted_logits(tmp_path, "float32"), expected_logits(model), atol=1e-4)


def on_the_int4_grid(tensor):
    """Weights that 4 bits hold exactly, so that int4 can be held to the tolerance of its activations."""
    if tensor.ndim == 1:
        return tensor
    levels = (tensor * 32).round().clamp(-7, 7)
    levels[:, 5::32] = -8
    return levels / 32


@pytest.mark.parametrize("name", ["llama3-rope", "qwen2", "qwen3"])
@pytest.mark.parametrize(("precision", "atol"), [("float16", 0.02), ("bfloat16", 0.16), ("int4", 0.02)])
def test_precisions(tmp_path, provider, name, precision, atol):
    model = save_model(tmp_path, name, on_the_int4_grid)
    np.testing.assert_allclose(
        converted_logits(tmp_path, precision, provider), expected_logits(model), atol=atol
    )


@pytest.mark.parametrize("name", ["qwen2-yarn", "linear-rope"])
def test_logits_beyond_the_stated_positions(tmp_path, name):
    model = save_model(tmp_path, name)
    edit_json(tmp_path / "config.json", max_position_embeddings=64)
    np.testing.assert_allclose(converted_logits(tmp_path, "float32"), expected_logits(model), atol=1e-4)


@pytest.mark.parametrize("name", ["llama3-rope", "qwen2-window", "qwen3"])
def test_greedy_tokens(tmp_path, provider, name):
    model = save_model(tmp_path, name)
    reply = Model(tmp_path, provider=provider, precision="float32").generate(
        "Once upon a time", max_tokens=12
    )
    logits = expected_logits(model, reply.prompt_tokens + reply.tokens[:-1])
    assert reply.tokens == logits[-12:].argmax(-1).tolist()
