"""Reads an `Architecture` from a transformers `config.json`, as version 4 or version 5 spells it."""

import math
from typing import Any

from gpurt.llm.errors import ModelError, UnsupportedModelError
from gpurt.llm.files import JsonConfig
from gpurt.llm.writer.architecture import Architecture
from gpurt.llm.writer.rotary import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

_MODEL_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

# Settings that change what a model computes, and the only values of them that the graph expresses.
_FIXED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}

_COMMON_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_TRAINED_POSITIONS = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", _TRAINED_POSITIONS, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _TRAINED_POSITIONS, "attention_factor", "beta_fast", "beta_slow", "truncate"},
}


def read_architecture(config: JsonConfig) -> Architecture:
    """Parses a config. Absent settings take transformers' defaults, but the sizes are required."""
    family = _supported_model_type(config)
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    _refuse_unsupported_settings(config)
    _refuse_unsupported_settings(rope)
    layers, hidden_size, heads = (
        _get_positive(config, key, int) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    max_positions = _get_positive(
        config, "max_position_embeddings", int, 2048 if family == "llama" else 32768
    )
    attention_bias = family != "qwen2" and config.get("attention_bias", bool, False)
    windowed_layers = () if family == "llama" else _windowed_layers(config, layers)
    scaling = _rope_scaling(config, rope, max_positions)
    try:
        return Architecture(
            layers=layers,
            hidden_size=hidden_size,
            mlp_size=_get_positive(config, "intermediate_size", int),
            heads=heads,
            kv_heads=_get_positive(config, "num_key_value_heads", int, heads),
            head_size=_get_positive(
                config, "head_dim", int, 128 if family == "qwen3" else hidden_size // heads
            ),
            vocab_size=_get_positive(config, "vocab_size", int),
            max_positions=_scaled_context(max_positions, scaling),
            norm_epsilon=_get_float(config, "rms_norm_eps", 1e-6),
            rope_theta=_get_float(rope if "rope_theta" in rope.values else config, "rope_theta", 10_000.0),
            rope_scaling=scaling,
            tied_embeddings=config.get("tie_word_embeddings", bool, False),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and config.get("mlp_bias", bool, False),
            qk_norm=family == "qwen3",
            window=_get_positive(config, "sliding_window", int, 4096) if windowed_layers else None,
            windowed_layers=windowed_layers,
        )
    except ValueError as error:
        raise UnsupportedModelError(str(error)) from error


def _get_positive(config: JsonConfig, key: str, kind: type[Any], default: float | None = None) -> Any:
    value = config.get(key, kind, default)
    if not 0 < value < math.inf:
        raise ModelError(f"{config.path}: {key!r} must be positive, not {value}")
    return value


def _get_float(config: JsonConfig, key: str, default: float) -> float:
    """Reads a positive number that may be absent but not null, for which transformers has no default."""
    return float(_get_positive(config, key, float, None if key in config.values else default))


def _supported_model_type(config: JsonConfig) -> str:
    family = config.get("model_type", str)
    if family not in _MODEL_CLASSES:
        raise UnsupportedModelError(f"its model_type is {family!r}, not one of {', '.join(_MODEL_CLASSES)}")
    classes = config.get("architectures", list, [])
    if classes and _MODEL_CLASSES[family].lower() not in [str(name).lower() for name in classes]:
        raise UnsupportedModelError(f"its architectures are {classes}, not {_MODEL_CLASSES[family]}")
    if "AutoModelForCausalLM" in config.section("auto_map").values:
        raise UnsupportedModelError("its auto_map says that it is defined by code of its own")
    return family


def _refuse_unsupported_settings(config: JsonConfig) -> None:
    for key, allowed in _FIXED_SETTINGS.items():
        value = config.values.get(key)
        if value is not None and value not in allowed:
            shown = "" if isinstance(value, dict) else f" to {value!r}"
            raise UnsupportedModelError(f"it sets {key}{shown}")


def _rope_scaling(config: JsonConfig, rope: JsonConfig, max_positions: int) -> RopeScaling | None:
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind not in _ROPE_KEYS:
        raise UnsupportedModelError(f"its rope type is {kind!r}, not one of {', '.join(_ROPE_KEYS)}")
    given = {key for key, value in rope.values.items() if value is not None}
    if unknown := given - _COMMON_ROPE_KEYS - _ROPE_KEYS[kind]:
        raise UnsupportedModelError(f"it gives {kind} rope the setting {min(unknown)!r}")
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(_get_positive(rope, "factor", float))
    trained = _get_positive(config, _TRAINED_POSITIONS, int, rope.get(_TRAINED_POSITIONS, int, max_positions))
    is_implied = kind == "yarn" and "factor" in rope.values  # by a null
    factor = _get_positive(rope, "factor", float, max_positions / trained if is_implied else None)
    if kind == "llama3":
        low, high = (_get_positive(rope, key, float) for key in ("low_freq_factor", "high_freq_factor"))
        if high < low:
            raise UnsupportedModelError("its rope high_freq_factor is below its low_freq_factor")
        return Llama3Scaling(factor, low, high, trained)
    return YarnScaling(
        factor,
        trained,
        amplitude=_get_positive(rope, "attention_factor", float, 1 + 0.1 * math.log(max(factor, 1))),
        beta_fast=_get_positive(rope, "beta_fast", float, 32),
        beta_slow=_get_positive(rope, "beta_slow", float, 1),
        truncate=rope.get("truncate", bool, "truncate" not in rope.values),  # to transformers, null is false
    )


def _scaled_context(max_positions: int, scaling: RopeScaling | None) -> int:
    """Returns the context length with RoPE scaling, which configs often leave at the trained length."""
    if scaling is None:
        return max_positions
    trained = max_positions if isinstance(scaling, LinearScaling) else scaling.trained_positions
    if isinstance(scaling, Llama3Scaling) and max_positions > trained:  # Llama 3.2's factor overshoots
        return max_positions
    return max(max_positions, int(trained * scaling.factor))


def _windowed_layers(config: JsonConfig, layers: int) -> tuple[int, ...]:
    enabled = config.get("use_sliding_window", bool, False)
    enabled = enabled and config.values.get("sliding_window", 4096) is not None
    kinds = config.get("layer_types", list, [])
    if not kinds:
        return tuple(range(config.get("max_window_layers", int, 28), layers)) if enabled else ()
    known = ("full_attention", "sliding_attention") if enabled else ("full_attention",)
    if len(kinds) != layers:
        raise ModelError(f"{config.path} lists {len(kinds)} layer_types for {layers} layers")
    if others := [kind for kind in kinds if kind not in known]:
        raise UnsupportedModelError(f"it has a layer of type {others[0]!r}")
    return tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
