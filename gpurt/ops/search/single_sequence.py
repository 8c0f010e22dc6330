"""Greedy search and nucleus sampling, which continue each prompt with one sequence."""

from dataclasses import dataclass

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT64, INT32
from gpurt.ops.search.loop import Arrays, SearchProgress, SearchRequest, SearchStrategy
from gpurt.ops.search.models import Tensors
from gpurt.ops.search.processors import LogitsProcessors
from gpurt.prims import Tensor
from gpurt.prims.arg_reduce import arg_reduce
from gpurt.prims.generic import gather_along
from gpurt.prims.host_tasks import TaskArray
from gpurt.prims.scatter import scatter_rows
from gpurt.prims.sorting import sort_order
from gpurt.prims.token_sampling import sample_tokens


@dataclass(frozen=True)
class GreedyStrategy(SearchStrategy):
    processors: LogitsProcessors
    pad_token: int

    def result_names(self, is_first: bool) -> list[str]:
        return ["tokens"]

    def select(self, logits: Tensor, step: Tensors) -> Tensors:
        return {"tokens": arg_reduce("max", self.processors.apply(logits, step), 1)}

    def start(self, request: SearchRequest) -> SearchProgress:
        return _GreedyProgress(self, request)


@dataclass(frozen=True)
class SamplingStrategy(GreedyStrategy):
    """Draws each token from the likeliest ones, which together have the probability `top_p`."""

    temperature: float
    top_p: float
    min_tokens_to_keep: int
    filter_value: float
    outputs_logits: bool

    def result_names(self, is_first: bool) -> list[str]:
        return ["tokens", "filtered logits"] if self.outputs_logits else ["tokens"]

    def select(self, logits: Tensor, step: Tensors) -> Tensors:
        filtered = self.processors.apply(
            logits, step | {"temperature": p.scalar(self.temperature, logits.dtype)}
        )
        if self.top_p < 1:
            filtered = self._keep_nucleus(filtered)
        unfiltered_draw = p.broadcast(p.literal([1, 0, 1], FLOAT64), (logits.shape[0], 3))
        tokens = sample_tokens(filtered, p.concat([unfiltered_draw, step["draws"]], 1))
        return {"tokens": tokens, "filtered logits": filtered}

    def start(self, request: SearchRequest) -> SearchProgress:
        return _SamplingProgress(self, request)

    def _keep_nucleus(self, logits: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        order = sort_order(logits, descending=True)
        ranked = gather_along(logits, order)
        probabilities = p.softmax(ranked)
        above = p.running_sum(probabilities) - probabilities
        is_kept = (above < self.top_p) | (p.iota(vocabulary) < max(self.min_tokens_to_keep, 1))
        places = p.iota(rows, 0, 2) * vocabulary + order
        return scatter_rows(
            logits, places, p.where(is_kept, ranked, self.filter_value), leading=2, distinct=True
        )


class _GreedyProgress(SearchProgress):
    def __init__(self, strategy: GreedyStrategy, request: SearchRequest) -> None:
        self._strategy, self._request = strategy, request
        self.sequences, self.parents = request.prompt[:, None], np.arange(len(request.prompt), dtype=INT32)
        self._has_ended = np.zeros((len(request.prompt), 1, 1), bool)

    def step_inputs(self) -> Arrays:
        return {}

    def advance(self, results: Arrays) -> bool:
        self._last_results = results
        tokens = self._request.host.read(results["tokens"]).reshape(-1, 1, 1)
        self._has_ended |= tokens == self._strategy.processors.eos_token
        tokens = np.where(self._has_ended, self._strategy.pad_token, tokens)  # the end token too
        self.sequences = np.concatenate([self.sequences, tokens], 2, dtype=INT32)
        return bool(self._has_ended.all())

    def outputs(self) -> list[TaskArray]:
        room = self._request.max_length - self.sequences.shape[2]
        sequences = np.pad(
            self.sequences[:, 0], [(0, 0), (0, room)], constant_values=self._strategy.pad_token
        )
        return [sequences, *(self._last_results[name] for name in self._strategy.result_names(False)[1:])]


class _SamplingProgress(_GreedyProgress):
    def __init__(self, strategy: SamplingStrategy, request: SearchRequest) -> None:
        super().__init__(strategy, request)
        seed = request.scalar("seed", 0)
        p.expect(seed >= 0, f"seed is {seed}, but must not be negative")
        self._random = np.random.default_rng(seed)

    def step_inputs(self) -> Arrays:
        return {"draws": self._random.random((len(self.sequences), 1))}
