"""Runs a decoder's graph over key/value caches and recurrent states that stay on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

import gpurt
from gpurt.llm.carried import carried_tensors
from gpurt.llm.errors import ModelError
from gpurt.llm.files import JsonConfig
from gpurt.llm.long_rope import short_context

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PROMPT_CHUNK = 512  # tokens in one run, which bounds the memory for activations


class SamplingParams(NamedTuple):
    """How one token is chosen: a row of the session's input `sampling`."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    draw: float = 0


class Decoder:
    """A session on a folder of the model builder's form, and what its inputs and outputs mean."""

    def __init__(self, session: gpurt.InferenceSession, config: JsonConfig, value_layout: str) -> None:
        """`config` is the model's genai_config.json. The session samples its logits, in `value_layout`."""
        path = config.path.parent
        if not config.section("search").get("past_present_share_buffer", bool, True):
            cure = "build it with `-p fp16 -e cuda`, `-p fp32 -e cpu` or `-p int4`"
            raise ModelError(f"{path} was built without a cache that it can update in place; {cure}")
        decoder = config.section("model").section("decoder")
        self.session = session
        self.provider: str = session.get_providers()[0]
        self.device = "cuda" if self.provider == CUDA else "cpu"
        self.carried = carried_tensors(session.get_inputs(), decoder, value_layout)
        self.has_states = any(tensor.is_state for tensor in self.carried)
        self.window = decoder.section("sliding_window").get("window_size", int, 0)
        self.short_context = short_context(config)

        inputs = {arg.name: arg for arg in session.get_inputs()}
        outputs = {arg.name: arg for arg in session.get_outputs()}
        lacking = {tensor.present for tensor in self.carried} - outputs.keys()
        if lacking or not self.carried:
            what = repr(min(lacking)) if lacking else "a cache"
            raise ModelError(f"{path} is not a text decoder of the builder's form: it lacks {what}")
        declared = outputs["logits"].shape[-1]
        self.vocab_size = (
            declared if isinstance(declared, int) else config.section("model").get("vocab_size", int)
        )
        self._positions = inputs.get("position_ids")
        others = inputs.keys() - {tensor.past for tensor in self.carried} - {"position_ids", "sampling"}
        if others != {"input_ids", "attention_mask"}:
            raise ModelError(f"{path} takes {sorted(others)}, not just input_ids and attention_mask")

    def is_long(self, length: int) -> bool:
        """Returns whether a sequence of this length uses LongRoPE's second rotary tables."""
        return self.short_context is not None and length > self.short_context

    def run(
        self, binding: gpurt.IOBinding, tokens: Sequence[Sequence[int]], lengths: list[int], is_long: bool
    ) -> None:
        """Binds the tokens, mask and positions, and runs the decoder once.

        `lengths` include the new tokens. The graph sums the mask's rows to find them, and chooses rotary
        tables by the mask's width.
        """
        ids, ends = np.array(tokens, np.int64), np.array(lengths, np.int64)[:, None]
        width = max(*lengths, (self.short_context or 0) + 1 if is_long else 0)
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", (np.arange(width) < ends).astype(np.int64))
        if self._positions is not None:
            positions = ends + np.arange(-ids.shape[1], 0)
            if len(self._positions.shape) == 3:  # time, height and width, which are alike for text
                positions = np.stack([positions] * 3)
            binding.bind_cpu_input("position_ids", positions)
        try:
            self.session.run_with_iobinding(binding)
        except gpurt.errors.NonFiniteLogits as error:
            cure = "if it overflows float16, choose bfloat16"
            raise ModelError(f"the model gave a logit that is not finite; {cure}") from error


class BatchKvCache:
    """The KV caches and recurrent states of a batch of sequences, in buffers of fixed capacity.

    Each buffer is bound as both past and present, so a run updates it in place. Nothing but the token ids
    and the mask is rebound between steps, which lets CUDA replay one captured graph. The logits never leave
    the device.
    """

    def __init__(self, decoder: Decoder, batch: int, capacity: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(batch)]
        """What the buffers hold. Those of an empty sequence may hold anything, its states included."""
        self._decoder = decoder
        self._is_long = [False] * batch  # which rotary tables each sequence was computed with
        # A sliding-window cache must have room for a window. With room for every token, it drops none.
        self._capacity = capacity = max(capacity, decoder.window)
        allocate = gpurt.OrtValue.ortvalue_from_shape_and_type
        self._buffers = {
            tensor: allocate(tensor.shape(batch, capacity), tensor.dtype.type, decoder.device, 0)
            for tensor in decoder.carried
        }
        self._sampling = np.zeros((batch, len(SamplingParams())))
        self._chosen = np.zeros((batch, 1), np.int64)
        self._step = decoder.session.io_binding()
        self._step.bind_ortvalue_input("sampling", gpurt.OrtValue.ortvalue_from_numpy(self._sampling))
        self._step.bind_ortvalue_output("next_tokens", gpurt.OrtValue.ortvalue_from_numpy(self._chosen))
        for tensor, buffer in self._buffers.items():
            self._step.bind_ortvalue_input(tensor.past, buffer)
            self._step.bind_ortvalue_output(tensor.present, buffer)

    def fill(self, row: int, tokens: Sequence[int]) -> int:
        """Prefills sequence `row` with `tokens`, and returns how many of them were cached already.

        Sequences are filled one at a time: attention takes a second chunk only in a batch of one, and no
        work goes into padding. No token is asked for, so the head does not run.
        """
        held, is_long = self.tokens[row], self._decoder.is_long(len(tokens) + 1)
        reused = _common_prefix_length(held, tokens)
        if is_long != self._is_long[row] or (self._decoder.has_states and reused < len(held)):
            reused = 0
        self.tokens[row], self._is_long[row] = held[:reused], is_long
        for start in range(reused, len(tokens), PROMPT_CHUNK):
            self._append(self._bind_row(row), [row], {row: tokens[start : start + PROMPT_CHUNK]})
        return reused

    def step(self, tokens: Sequence[int | None], samplings: Sequence[SamplingParams]) -> list[int]:
        """Appends a token to each sequence, and chooses the one to follow it.

        A sequence given `None` is finished, and is emptied: its place in the batch runs a dummy token.
        """
        running = {row: [token] for row, token in enumerate(tokens) if token is not None}
        for row, held in enumerate(self.tokens):
            if row not in running:
                self.tokens[row] = []
            elif self._decoder.is_long(len(held) + 1) != self._is_long[row]:
                self.fill(row, held)
        self._sampling[:] = samplings
        lacks_states = self._decoder.has_states and not all(self.tokens[row] for row in running)
        if lacks_states or len({self._is_long[row] for row in running}) > 1:
            for row, added in running.items():
                binding = self._bind_row(row)
                own = gpurt.OrtValue.ortvalue_from_numpy(self._chosen[row, None])
                binding.bind_ortvalue_output("next_tokens", own)
                self._append(binding, [row], {row: added})
        else:
            self._append(self._step, range(len(tokens)), running)
        return [int(token) for token in self._chosen[:, 0]]

    def _append(
        self, binding: gpurt.IOBinding, rows: Sequence[int], added: Mapping[int, Sequence[int]]
    ) -> None:
        """Runs the `rows` that are bound. Those with nothing added get a dummy token."""
        ids = [added.get(row, [0]) for row in rows]
        lengths = [len(self.tokens[row]) + len(new) for row, new in zip(rows, ids, strict=True)]
        held = {row: self.tokens[row] for row in added}
        if self._decoder.has_states:  # a run that fails may have advanced some of them
            for row in added:
                self.tokens[row] = []
        self._decoder.run(binding, ids, lengths, any(self._is_long[row] for row in added))
        for row, new in added.items():
            held[row].extend(new)
            self.tokens[row] = held[row]

    def _bind_row(self, row: int) -> gpurt.IOBinding:
        """Binds one sequence's slice of every buffer, as a batch of one. If it is empty, states are zero."""
        binding, device = self._decoder.session.io_binding(), self._decoder.device
        binding.bind_cpu_input("sampling", self._sampling[row, None])
        for tensor, buffer in self._buffers.items():
            shape = tensor.shape(1, self._capacity)
            address = buffer.data_ptr() + row * math.prod(shape) * tensor.dtype.itemsize
            if tensor.is_state and not self.tokens[row]:
                binding.bind_cpu_input(tensor.past, np.zeros(shape, tensor.dtype))
            else:
                binding.bind_input(tensor.past, device, 0, tensor.dtype.type, shape, address)
            binding.bind_output(tensor.present, device, 0, tensor.dtype.type, shape, address)
        return binding


def _common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
