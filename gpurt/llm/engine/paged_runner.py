"""Runs any mix of prompts and decoding sequences as one packed batch, over a paged KV cache."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpurt
from gpurt.llm.engine.block_manager import BlockManager
from gpurt.llm.engine.decoder import DecoderSession
from gpurt.llm.engine.kv_cache import KvCacheBuffers
from gpurt.llm.engine.request import Request
from gpurt.llm.engine.runner import ModelRunner
from gpurt.llm.errors import ModelError
from gpurt.llm.sampler import Sampler

BLOCK_SIZE = 32
_MIN_TABLE_TOKENS = 4096  # a block table widens only for longer sequences, since that takes a new plan
_MAX_BINDINGS = 256


class PagedRunner(ModelRunner):
    """Drives a graph with PagedAttention. Every step is one run."""

    max_speculating = 4  # one sequence's draft slows the step for all

    def __init__(self, decoder: DecoderSession, context_length: int, short_context: int | None) -> None:
        if short_context and context_length > short_context:  # its graph picks one table for a whole batch
            raise ModelError(
                f"this paged model changes its rotary tables after {short_context} tokens; "
                "lower context_length to that, or build it without use_paged_attention"
            )
        block_size = decoder.block_size or BLOCK_SIZE
        super().__init__(decoder, BlockManager(block_size), KvCacheBuffers(decoder, block_size))
        self._widths = _MIN_TABLE_TOKENS // block_size or 1, self.blocks.blocks_for(context_length)
        self._steps: dict[tuple[int, bool], PackedStep] = {}  # by batch size, and whether all are decoding

    def split(self, batch: list[Request]) -> list[list[Request]]:
        return [batch]

    def run(self, group: list[Request], options: gpurt.RunOptions | None) -> Sampler:
        is_decoding = sum([request.scheduled for request in group]) == len(group)
        step = self._steps.get((len(group), is_decoding)) or self._add_step(len(group), is_decoding)
        if is_decoding:
            step.pack_decoding(group)
        else:
            step.pack_mixed(group)
        self.decoder.session.run_with_iobinding(step.binding, options)
        return step.sampler

    def drop_bindings(self) -> None:
        self._steps.clear()

    def _add_step(self, batch_size: int, is_decoding: bool) -> "PackedStep":
        if len(self._steps) == _MAX_BINDINGS:
            del self._steps[next(iter(self._steps))]
        binding = self.buffers.bind(0, self.buffers.total_blocks)
        step = PackedStep(
            self.decoder, binding, Sampler(binding, self.sampler_tables), batch_size, *self._widths
        )
        self._steps[batch_size, is_decoding] = step
        return step


class PackedStep:
    """The inputs of steps of one batch size. They stay bound and are overwritten, which costs a run least."""

    def __init__(
        self,
        decoder: DecoderSession,
        binding: gpurt.IOBinding,
        sampler: Sampler,
        batch_size: int,
        min_width: int,
        max_width: int,
    ) -> None:
        """The block table starts with `min_width` columns, and never has more than `max_width`."""
        self.binding, self.sampler = binding, sampler
        self._inputs = decoder.inputs
        self._max_width = max_width
        self._rows = list(range(batch_size))
        self._ids = np.zeros(batch_size, np.int64)
        self._starts = np.arange(batch_size + 1, dtype=np.int32)
        self._past_lengths = np.zeros(batch_size, np.int32)
        self._bind("input_ids", self._ids)
        self._bind("cumulative_sequence_lengths", self._starts)
        self._bind("past_sequence_lengths", self._past_lengths)
        self._bind("attention_metadata", np.zeros(3, np.int32))  # hints that gpurt's kernels do not need
        self._bind("logits_indices", np.array(self._rows, np.int32))
        self._bind_table(min_width)

    def pack_decoding(self, group: list[Request]) -> None:
        """Writes the inputs of a step in which every sequence has one token."""
        self._ids[:] = [request.tokens[request.computed] for request in group]
        self._pack_positions(group)
        self.sampler.prepare([request.sampling for request in group], self._rows)

    def pack_mixed(self, group: list[Request]) -> None:
        """Writes the inputs of a step with prompt chunks or drafts."""
        ids = itertools.chain.from_iterable(request.scheduled_tokens() for request in group)
        self._bind("input_ids", np.fromiter(ids, np.int64))
        self._starts[1:] = ends = list(itertools.accumulate(request.scheduled for request in group))
        self._pack_positions(group)
        drafts = [request.draft for request in group]
        rows = [
            row for end, draft in zip(ends, drafts, strict=True) for row in range(end - 1 - len(draft), end)
        ]
        if "logits_indices" in self._inputs:  # the graph selects the rows itself
            self._bind("logits_indices", np.array(rows, np.int32))
            rows = list(range(len(rows)))
        self.sampler.prepare([request.sampling for request in group], rows, drafts if any(drafts) else None)

    def _pack_positions(self, group: list[Request]) -> None:
        """Writes where the new tokens go: the past lengths, and the block table's changed rows."""
        self._past_lengths[:] = [request.computed for request in group]
        if arg := self._inputs.get("position_ids"):
            positions = np.concatenate([each.computed + np.arange(each.scheduled) for each in group])
            self._bind("position_ids", np.stack([positions] * 3) if arg.shape[0] == 3 else positions)
        tables = [request.blocks for request in group]
        if tables == self._written:
            return
        if (width := max(map(len, tables))) > self._table.shape[1]:
            self._bind_table(1 << (width - 1).bit_length())
        for row, blocks in enumerate(tables):
            if blocks != self._written[row]:
                self._table[row, : len(blocks)] = blocks
                self._table[row, len(blocks) :] = -1
                self._written[row] = blocks.copy()

    def _bind_table(self, width: int) -> None:
        self._written: list[list[int]] = [[] for _ in self._rows]
        self._table = np.full((len(self._rows), min(width, self._max_width)), -1, np.int32)
        self._bind("block_table", self._table)
        self._bind("block_table_windowed", self._table)  # sliding-window layers keep every block too

    def _bind(self, name: str, array: NDArray[Any]) -> None:
        """Binds an input, if the graph has it."""
        if name in self._inputs:
            self.binding.bind_cpu_input(name, array)
