"""Drives a decoder in onnxruntime-genai's format, on gpurt or on onnxruntime: the calls are the same."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from gpurt.llm.writer import Architecture
from gpurt.llm.writer.precision import Array

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
LAYOUTS = ("BNSH", "BNHS")


def open_session(
    runtime: ModuleType, path: Path, device: str, layout: str = "BNSH", **provider_options: str
) -> Any:
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    if layout != "BNSH":
        options.add_session_config_entry("session.gqa_value_layout", layout)
    # onnxruntime-gpu always leaves shape arithmetic to the CPU.
    if device == "cuda" and runtime.__name__ == "gpurt":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = runtime.InferenceSession(str(path), options, [(PROVIDERS[device], provider_options)])
    if session.get_providers()[0] != PROVIDERS[device]:
        raise RuntimeError(f"{runtime.__name__} cannot use {PROVIDERS[device]}")
    return session


def cache_names(layers: int) -> dict[str, str]:
    """Maps the name of each past KV input to that of its present output."""
    return {
        f"past_key_values.{layer}.{kind}": f"present.{layer}.{kind}"
        for layer in range(layers)
        for kind in ("key", "value")
    }


def to_layout(name: str, cache: Array, layout: str) -> Array:
    """Converts a BNSH KV cache to the session's `layout`, which affects values only."""
    is_transposed = layout == "BNHS" and name.endswith(".value")
    return np.ascontiguousarray(cache.swapaxes(2, 3)) if is_transposed else cache


def token_feeds(ids: Array, past_length: int) -> dict[str, Array]:
    """Returns the inputs that feed `ids` after `past_length` earlier tokens."""
    return {"input_ids": ids, "attention_mask": np.ones((len(ids), past_length + ids.shape[1]), np.int64)}


def blank_caches(
    arch: Architecture, dtype: np.dtype[Any], layout: str = "BNSH", *, batch: int = 1, capacity: int = 0
) -> dict[str, Array]:
    """Returns KV caches full of NaN, which shows in the logits if a row is read before it is written."""
    shape = (batch, arch.kv_heads, capacity, arch.head_size)
    return {name: to_layout(name, np.full(shape, np.nan, dtype), layout) for name in cache_names(arch.layers)}


class GrowingDecoder:
    """Decodes with plain `run()`: each call's present KV caches are the next one's past."""

    def __init__(self, session: Any, caches: dict[str, Array]) -> None:
        self._session = session
        self._past = caches
        self._outputs = ["logits", *cache_names(len(caches) // 2).values()]
        self._held = 0

    def feed(self, ids: Array) -> Array:
        logits, *presents = self._session.run(self._outputs, token_feeds(ids, self._held) | self._past)
        self._past = dict(zip(self._past, presents, strict=True))
        self._held += ids.shape[1]
        return np.asarray(logits)


class InPlaceDecoder:
    """Decodes with one buffer bound as past and as present, so a run appends in place."""

    def __init__(self, runtime: ModuleType, session: Any, caches: dict[str, Array], device: str) -> None:
        self._session = session
        self._buffers = {
            name: runtime.OrtValue.ortvalue_from_numpy(cache, device, 0) for name, cache in caches.items()
        }
        self._binding = session.io_binding()
        self._binding.bind_output("logits")
        for past, present in cache_names(len(caches) // 2).items():
            self._binding.bind_ortvalue_input(past, self._buffers[past])
            self._binding.bind_ortvalue_output(present, self._buffers[past])
        self._held = 0

    def feed(self, ids: Array) -> Array:
        for name, array in token_feeds(ids, self._held).items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")  # or onnxruntime would insist on the last run's shape
        self._session.run_with_iobinding(self._binding)
        self._held += ids.shape[1]
        return np.asarray(self._binding.get_outputs()[0].numpy())
