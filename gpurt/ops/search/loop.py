"""The generation loop of every search operator.

A step is one plan: it reorders the KV caches, runs the decoder, processes the logits and selects candidates.
The host reads only those few candidates, and keeps the token sequences.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, INT32, NDArray
from gpurt.ops.search.models import SearchModel, Tensors, beam_rows, repeat_for_beams
from gpurt.prims import Tensor
from gpurt.prims.host_tasks import GraphBody, TaskArray, TaskRuntime, read_scalar, run_queued

Arrays: TypeAlias = dict[str, TaskArray]

# A step's plan leaves out the processor of an input that has this value.
_NEUTRAL = {"min_length": 0, "repetition_penalty": 1, "temperature": 1, "logits_processor": 0}
_STEP_INPUTS = ("vocab_mask", "presence_mask", "cross_qk_layer_head")  # the node's, which every step reads
_PROMPT_INPUTS = ("input_ids", "attention_mask", "prefix_vocab_mask")  # those that only the first reads
_MAX_LENGTH = 1 << 20


@dataclass(frozen=True)
class SearchRequest:
    """One run of a search node: its inputs by name, and the tokens [batch, length] to continue."""

    host: TaskRuntime
    inputs: Arrays
    prompt: NDArray
    max_length: int

    def scalar(self, name: str, default: float) -> Any:
        return read_scalar(self.host, self.inputs[name], name) if name in self.inputs else default


class SearchProgress(abc.ABC):
    """The host's side of one run of a search."""

    sequences: NDArray  # int32 [batch, beams, length]
    parents: NDArray  # int32 [batch * beams]: the row that each beam continued in the last step

    @abc.abstractmethod
    def step_inputs(self) -> Arrays:
        """Returns what the next step's `select` reads besides the sequences."""

    @abc.abstractmethod
    def advance(self, results: Arrays) -> bool:
        """Appends a token to each sequence, from a step's results. Returns whether the search is done."""

    @abc.abstractmethod
    def outputs(self) -> list[TaskArray]:
        """Returns the node's outputs."""


class SearchStrategy(abc.ABC):
    """How a search chooses tokens: a traced selection on the device, and bookkeeping on the host."""

    @abc.abstractmethod
    def result_names(self, is_first: bool) -> list[str]:
        """Returns the names of the step's results that `SearchProgress.advance` needs."""

    @abc.abstractmethod
    def select(self, logits: Tensor, step: Tensors) -> Tensors:
        """Traces the choice of candidates from float32 logits [batch * beams, vocabulary]."""

    @abc.abstractmethod
    def start(self, request: SearchRequest) -> SearchProgress: ...


def run_search(
    model: SearchModel,
    strategy: SearchStrategy,
    inputs: Mapping[str, Tensor],
    *,
    start_token: int,
    vocab_size: int,
) -> tuple[Tensor, ...]:
    """Generates tokens in a host task, and returns the strategy's outputs."""
    captures = {name: x for subgraph in model.subgraphs for name, x in subgraph.captures.items()}
    operands = {**inputs, **captures}
    loop = _SearchLoop(model, strategy, list(operands), list(captures), start_token, vocab_size)
    return run_queued(loop, list(operands.values()))


class _NamedBody(GraphBody):
    """A function from named tensors to named tensors, as a body that a host task can run."""

    def __init__(
        self, function: Callable[[Tensors], Tensors], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self._function, self.input_names, self.output_names = function, inputs, outputs
        self.input_count, self.output_count = len(inputs), len(outputs)

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        results = self._function(dict(zip(self.input_names, arguments, strict=True)))
        return tuple(results[name] for name in self.output_names)


@dataclass(eq=False)
class _SearchLoop:
    """The host task of a search node."""

    model: SearchModel
    strategy: SearchStrategy
    operand_names: Sequence[str]
    capture_names: Sequence[str]
    start_token: int
    vocab_size: int  # if positive, the logits past it are padding

    def __post_init__(self) -> None:
        self._body_for = functools.cache(self._make_body)  # the runtime keeps plans by body

    def __call__(self, host: TaskRuntime, *arrays: TaskArray) -> list[TaskArray]:
        request = self._request(host, dict(zip(self.operand_names, arrays, strict=True)))
        inputs, progress = request.inputs, self.strategy.start(request)
        state = _processor_settings(request) | {"max_length": np.array([request.max_length], INT32)}
        state |= {
            name: host.resident(inputs[name])
            for name in (*_STEP_INPUTS, *self.capture_names)
            if name in inputs
        }
        batch, beams, prompt_length = progress.sequences.shape
        # For each beam and position, the beam whose cache holds it.
        indirection = np.zeros((batch * beams, request.max_length), INT32)
        # Shared buffers are updated in place, unless their rows must be reordered to follow the beams.
        decoder, caches = self.model.decoder, self.model.self_caches
        is_in_place = decoder.has_shared_buffers and (beams == 1 or decoder.follows_beams)
        feeds = {name: inputs[name] for name in _PROMPT_INPUTS if name in inputs}
        for length in range(prompt_length, request.max_length):
            is_first = length == prompt_length
            feeds |= state | progress.step_inputs() | {"sequences": progress.sequences}
            body = self._body_for(is_first, tuple(feeds))
            buffers = [state[name] for name in caches] if is_in_place and not is_first else []
            outputs = host.run_in_place(body, list(feeds.values()), buffers)
            results = dict(zip(body.output_names, outputs, strict=True))
            state |= {name: results[name] for name in self._state_names(is_first)}
            if is_in_place and is_first:
                state |= {name: host.copy(state[name]) for name in caches}
            if progress.advance(results):
                break
            if decoder.follows_beams:
                indirection[:, length - 1] = np.arange(batch * beams) % beams
                indirection = indirection[progress.parents]
                feeds = {"cache_indirection": indirection.reshape(batch, beams, -1)}
            else:
                feeds = {"parents": progress.parents} if beams > 1 else {}
        return progress.outputs()

    def _request(self, host: TaskRuntime, inputs: Arrays) -> SearchRequest:
        if self.model.prompt_input in inputs:
            prompt = host.read(inputs[self.model.prompt_input])
        else:
            p.expect(self.start_token >= 0, "an encoder-decoder model needs a decoder_start_token_id")
            prompt = np.full((inputs["input_ids"].shape[0], 1), self.start_token, INT32)
        max_length, shortest = read_scalar(host, inputs["max_length"], "max_length"), prompt.shape[1] + 1
        p.expect(
            shortest <= max_length <= _MAX_LENGTH,
            f"max_length is {max_length}, but must be from {shortest} to {_MAX_LENGTH}, prompt included",
        )
        return SearchRequest(host, inputs, prompt, max_length)

    def _state_names(self, is_first: bool) -> list[str]:
        return [
            *self.model.self_caches,
            *((*self.model.fixed_state, *self.model.shared_state) if is_first else ()),
        ]

    def _make_body(self, is_first: bool, input_names: Sequence[str]) -> _NamedBody:
        output_names = [*self._state_names(is_first), *self.strategy.result_names(is_first)]
        return _NamedBody(self._first_step if is_first else self._next_step, input_names, output_names)

    def _first_step(self, step: Tensors) -> Tensors:
        """Runs each prompt once, and copies its state to all its beams, except what they can share."""
        model, (batch, beams, _) = self.model, step["sequences"].shape
        results = model.prefill(step)
        axes = dict.fromkeys(model.self_caches, model.cache_batch_axis) | dict.fromkeys(model.fixed_state, 0)
        results |= {name: repeat_for_beams(results[name], beams, axis) for name, axis in axes.items()}
        logits = repeat_for_beams(self._last_logits(results["logits"], batch), beams)
        return results | self.strategy.select(logits, step)

    def _next_step(self, step: Tensors) -> Tensors:
        model = self.model
        if (parents := step.get("parents")) is not None:
            step |= {
                name: p.gather(step[name], parents, model.cache_batch_axis) for name in model.self_caches
            }
        # The attention that reads these repeats is rewritten to read each prompt's one copy.
        step |= {
            name: repeat_for_beams(step[name], int(step["sequences"].shape[1])) for name in model.shared_state
        }
        results = model.decode(step)
        for name in model.self_caches if model.decoder.has_shared_buffers else ():
            p.expect_shape(f"the present of the shared buffer {name!r}", results[name], step[name].shape)
        logits = self._last_logits(results["logits"], beam_rows(step["sequences"]).shape[0])
        return results | self.strategy.select(logits, step)

    def _last_logits(self, logits: Tensor, rows: Dim) -> Tensor:
        p.expect_type("the logits", logits, dtypes.HALVES, FLOAT32)
        fits = logits.rank == 3 and logits.shape[0] == rows and logits.shape[1] > 0
        p.expect(fits, f"the logits are {dims.show(logits.shape)}, not [batch, length, vocabulary]")
        _, length, columns = logits.shape
        p.expect(
            self.vocab_size <= columns, f"vocab_size is {self.vocab_size}, but there are {columns} logits"
        )
        last = p.reshape(p.narrow(logits, 1, length - 1, 1), (rows, columns))
        return p.widen(p.narrow(last, 1, 0, self.vocab_size) if self.vocab_size > 0 else last)


def _processor_settings(request: SearchRequest) -> Arrays:
    """Returns the scalar inputs of the logits processors that this run needs."""
    values = {name: request.scalar(name, neutral) for name, neutral in _NEUTRAL.items()}
    for name in ("repetition_penalty", "temperature"):
        p.expect(values[name] > 0, f"{name} is {values[name]}, but must be above 0")
    kind = values["logits_processor"]
    p.expect(kind in (0, 1), f"logits_processor is {kind}, but must be 0, or 1 for Whisper's timestamps")
    return {name: np.array(value, FLOAT32) for name, value in values.items() if value != _NEUTRAL[name]}
