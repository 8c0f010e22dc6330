"""The workload that times GroupQueryAttention alone."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.decoding import cache_names
from bench.gpu.workloads.base import Cost, Workload
from gpurt.llm.writer import Architecture
from gpurt.llm.writer.onnx_file import MICROSOFT, OnnxFile
from gpurt.llm.writer.precision import Array
from gpurt.llm.writer.rotary import rotary_tables
from tests.support.attention_reference import group_query_attention

_DECODE_STEPS = 4
_CHECKED_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class AttentionWorkload(Workload):
    """GroupQueryAttention as a decoder has it, with packed heads, rotation and an append in place.

    Each of the layers has its own cache, so by the time that one is read again the others have evicted it.
    """

    arch: Architecture
    context: int
    """The KV cache's length after the last step. Either all its tokens are new, or one is."""
    layers: int

    @property
    def path(self) -> Path:
        return self._write_graph(self._build)

    @cached_property
    def device_inputs(self) -> dict[str, Array]:
        width = (self.arch.heads + 2 * self.arch.kv_heads) * self.arch.head_size
        return {
            "qkv": self._normal(0, 1, self.tokens, width),
            **self._random_caches(self.arch, self.layers, self.context),
        }

    @cached_property
    def steps(self) -> list[dict[str, Array]]:
        return [_lengths(total) for total in range(self.past_length + self.tokens, self.context + 1)]

    @property
    def past_length(self) -> int:
        """The KV cache's length before the first step. It then changes, so no runtime can specialise."""
        return self.context - _DECODE_STEPS if self.tokens == 1 else 0

    @property
    def caches(self) -> dict[str, str]:
        return cache_names(self.layers)

    @property
    def outputs(self) -> list[str]:
        return [f"output.{layer}" for layer in range(self.layers)]

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return 1, self.tokens, self.arch.heads * self.arch.head_size

    @property
    def cost(self) -> Cost:
        arch = self.arch
        if self.tokens == 1:
            return Cost(
                self.layers,
                nbytes=2 * arch.kv_heads * self.past_length * arch.head_size * self.dtype.itemsize,
            )
        visible_pairs = self.tokens * (self.tokens + 1) // 2
        return Cost(self.layers, flops=4 * visible_pairs * arch.heads * arch.head_size)

    @property
    def checked_rows(self) -> list[int]:
        """The last query rows, which attend to the most keys."""
        return list(range(self.tokens))[-_CHECKED_TOKENS:]

    @cached_property
    def tables(self) -> dict[str, Array]:
        cos, sin = rotary_tables(self.context, self.arch.head_size, self.arch.rope_theta, None)
        return {"cos_cache": cos.astype(self.dtype), "sin_cache": sin.astype(self.dtype)}

    @property
    def _attributes(self) -> dict[str, int]:
        return {"num_heads": self.arch.heads, "kv_num_heads": self.arch.kv_heads, "do_rotary": 1}

    def _build(self, file: OnnxFile) -> None:
        arch, int32 = self.arch, np.dtype(np.int32)
        qkv = file.input("qkv", self.dtype, self.device_inputs["qkv"].shape)
        common = [file.input("seqlens_k", int32, [1]), file.input("total_sequence_length", int32, [1])]
        common += [file.weight(name, table) for name, table in self.tables.items()]
        shape = (1, arch.kv_heads, "capacity", arch.head_size)
        pasts = [file.input(name, self.dtype, shape) for name in self.caches]
        presents = [file.output(name, self.dtype, shape) for name in self.caches.values()]
        for layer, name in enumerate(self.outputs):
            own = slice(2 * layer, 2 * layer + 2)
            inputs = [qkv, "", "", *pasts[own], *common]
            outputs = [file.output(name, self.dtype, self.output_shape), *presents[own]]
            file.node("GroupQueryAttention", name, inputs, outputs, domain=MICROSOFT, **self._attributes)

    def _reference(self) -> list[Array]:
        qkv, keys, values = list(self.device_inputs.values())[:3]
        inputs = {"past_key": keys, "past_value": values, **self.tables}
        if unchecked := self.checked_rows[0]:
            # A window of one key makes these rows cheap, and fills the cache all the same.
            earlier = inputs | {"query": qkv[:, :unchecked], **_lengths(unchecked)}
            filled = group_query_attention(earlier, self._attributes | {"local_window_size": 1})
            inputs |= {"past_key": filled.present_key, "past_value": filled.present_value}
        inputs |= {"query": qkv[:, unchecked:], **self.steps[0]}
        return [group_query_attention(inputs, self._attributes).output] * len(self.checked_outputs)


def _lengths(total: int) -> dict[str, Array]:
    return {
        "seqlens_k": np.array([total - 1], np.int32),
        "total_sequence_length": np.array([total], np.int32),
    }
