"""The workload that times a whole decoder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.decoding import cache_names, token_feeds
from bench.gpu import reference
from bench.gpu.workloads.base import Cost, Workload, written_once
from gpurt.llm.writer import Architecture, write_seeded_model
from gpurt.llm.writer.onnx_file import MODEL_FILE
from gpurt.llm.writer.precision import Array

_CHECKED_TOKENS = 2


def seeded_decoder(scratch: Path, arch: Architecture, precision: str) -> Path:
    folder = written_once(
        scratch, (arch, precision), lambda draft: write_seeded_model(draft, arch, precision)
    )
    return folder / MODEL_FILE


@dataclass(frozen=True, kw_only=True)
class DecoderWorkload(Workload):
    """A whole model: a prompt, or decode steps from token ids on the host to logits on the host.

    The `past_length` earlier tokens have random keys and values, so its reference costs only one token.
    """

    arch: Architecture
    batch: int = 1
    past_length: int = 0
    step_count: int = 1
    """Each step holds one token more, as in generation."""

    @property
    def path(self) -> Path:
        return seeded_decoder(self.scratch, self.arch, self.precision)

    @cached_property
    def device_inputs(self) -> dict[str, Array]:
        capacity = self.past_length + self.step_count * self.tokens
        return self._random_caches(self.arch, self.arch.layers, capacity, self.batch)

    @cached_property
    def steps(self) -> list[dict[str, Array]]:
        shape = (self.step_count, self.batch, self.tokens)
        ids = np.random.default_rng(0).integers(self.arch.vocab_size, size=shape)
        return [token_feeds(each, self.past_length + index * self.tokens) for index, each in enumerate(ids)]

    @property
    def caches(self) -> dict[str, str]:
        return cache_names(self.arch.layers)

    @property
    def outputs(self) -> list[str]:
        return ["logits"]

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.batch, self.tokens, self.arch.vocab_size

    @property
    def returns_to_host(self) -> bool:
        return self.tokens == 1

    @property
    def cost(self) -> Cost:
        if self.tokens > 1:
            return Cost(tokens=self.batch * self.tokens)
        arch, weights = self.arch, reference.mapped_weights(self.path)
        matrices = sum(array.nbytes for name, array in weights.items() if ".MatMul.weight" in name)
        cache = 2 * arch.layers * arch.kv_heads * self.past_length * arch.head_size * self.dtype.itemsize
        return Cost(tokens=self.batch, nbytes=matrices + self.batch * cache)

    @property
    def layer_count(self) -> int:
        return self.arch.layers

    @property
    def checked_rows(self) -> list[int]:
        """The first rows of the batch's last item, which depend on no others."""
        start = (self.batch - 1) * self.tokens
        return list(range(start, start + min(self.tokens, _CHECKED_TOKENS)))

    def _reference(self) -> list[Array]:
        feeds = token_feeds(self.steps[0]["input_ids"][-1:, :_CHECKED_TOKENS], self.past_length)
        caches = {name: cache[-1:, :, : self.past_length] for name, cache in self.device_inputs.items()}
        return reference.evaluate(self.path, feeds | caches, self.outputs)
