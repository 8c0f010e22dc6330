"""Beam search. The device finds each prompt's best continuations, and the host keeps its hypotheses."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT32, FLOAT64, INT32, NDArray
from gpurt.ops.search.loop import Arrays, SearchProgress, SearchRequest, SearchStrategy
from gpurt.ops.search.models import Tensors, beam_rows
from gpurt.ops.search.processors import LogitsProcessors
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along
from gpurt.prims.host_tasks import TaskArray, select_row
from gpurt.prims.normalization import log_softmax
from gpurt.prims.sorting import sort_order

_UNUSED_BEAM_SCORE = -1e9  # all beams start alike, so the first step continues only one
_MAX_BEAMS = 128


@dataclass(frozen=True)
class BeamStrategy(SearchStrategy):
    """Outputs sequences, their scores, each step's scores, cross QK and the probability of no speech.

    The last three are empty unless they are asked for.
    """

    processors: LogitsProcessors
    pad_token: int
    early_stopping: bool
    outputs_scores: bool
    outputs_cross_qk: bool = False
    no_speech_token: int | None = None

    def result_names(self, is_first: bool) -> list[str]:
        optional = {
            "scores": self.outputs_scores,
            "cross_qk": self.outputs_cross_qk,
            "no speech": self.no_speech_token is not None and is_first,
        }
        return ["candidates", *(name for name, is_wanted in optional.items() if is_wanted)]

    def select(self, logits: Tensor, step: Tensors) -> Tensors:
        (batch, beams, _), vocabulary = step["sequences"].shape, logits.shape[1]
        logprobs = log_softmax(logits)
        scores = self.processors.apply(logprobs, step) + beam_rows(step["beam scores"])
        flat = p.reshape(scores, (batch, beams * vocabulary))
        # Each beam has one end token, so at least half of these candidates go on.
        best = sort_order(flat, 2 * beams, descending=True)
        columns = gather_along(flat, best), best / vocabulary, p.elementwise("modulo", best, vocabulary)
        # float64 holds scores, beams and tokens exactly, so that the host waits for one copy.
        candidates = p.concat([p.unsqueeze(p.cast(x, FLOAT64), 2) for x in columns], 2)
        results = {"candidates": candidates, "scores": p.reshape(scores, (batch, beams, vocabulary))}
        if (token := self.no_speech_token) is not None:
            p.expect(0 <= token < vocabulary, f"no_speech_token_id {token} is not in the vocabulary")
            results["no speech"] = p.exp(p.narrow(p.select(logprobs, 1, token), 0, 0, batch, int(beams)))
        return results

    def start(self, request: SearchRequest) -> SearchProgress:
        return _BeamProgress(self, request)


class _Hypothesis(NamedTuple):
    score: float
    tokens: NDArray
    rows: NDArray  # the row that it had in each step


@dataclass
class _BestHypotheses:
    """One prompt's best finished sequences, best first."""

    capacity: int
    length_penalty: float
    kept: list[_Hypothesis] = field(default_factory=list)
    is_final: bool = False

    def add(self, logprob: float, tokens: NDArray, rows: NDArray) -> None:
        hypothesis = _Hypothesis(self.normalised(logprob, len(tokens)), tokens, rows)
        bisect.insort(self.kept, hypothesis, key=lambda each: -each.score)
        del self.kept[self.capacity :]

    def normalised(self, logprob: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(logprob) / np.float32(length) ** np.float32(self.length_penalty))


class _BeamProgress(SearchProgress):
    def __init__(self, strategy: BeamStrategy, request: SearchRequest) -> None:
        self._strategy, self._request = strategy, request
        batch, beams = len(request.prompt), request.scalar("num_beams", 1)
        p.expect(1 <= beams <= _MAX_BEAMS, f"num_beams is {beams}, but must be from 1 to {_MAX_BEAMS}")
        self._returned = request.scalar("num_return_sequences", 1)
        p.expect(
            1 <= self._returned <= beams,
            f"num_return_sequences is {self._returned}, but must be from 1 to num_beams, which is {beams}",
        )
        self.sequences = np.repeat(request.prompt[:, None], beams, 1)
        self._scores = np.full((batch, beams), _UNUSED_BEAM_SCORE, FLOAT32)
        self._scores[:, 0] = 0
        self._rows = np.empty((batch * beams, 0), INT32)  # each beam's row in each step so far
        self._finished = [_BestHypotheses(beams, request.scalar("length_penalty", 1)) for _ in range(batch)]
        self._steps: list[Arrays] = []  # the optional results, which stay on the device
        forced = request.inputs.get("extra_decoding_ids")
        self._forced = np.empty((batch, 0), INT32) if forced is None else request.host.read(forced)

    def step_inputs(self) -> Arrays:
        inputs: Arrays = {"beam scores": self._scores[:, :, None]}
        if (step := len(self._steps)) < self._forced.shape[1]:
            has_stopped = (self._forced[:, :step] < 0).any(1, keepdims=True)
            inputs["forced tokens"] = np.where(has_stopped, INT32.type(-1), self._forced[:, step, None])
        return inputs

    def advance(self, results: Arrays) -> bool:
        batch, beams, length = self.sequences.shape
        self._steps.append({name: results[name] for name in self._strategy.result_names(not self._steps)[1:]})
        self._rows = np.column_stack([self._rows, np.arange(batch * beams, dtype=INT32)])
        candidates = self._request.host.read(results["candidates"])
        continued = (each for prompt in range(batch) for each in self._next_beams(prompt, candidates))
        scores, parents, tokens = zip(*continued, strict=True)
        self._scores, self.parents = np.array(scores, FLOAT32).reshape(batch, beams), np.array(parents, INT32)
        self._rows = self._rows[self.parents]
        kept = self.sequences.reshape(batch * beams, length)[self.parents]
        self.sequences = np.column_stack([kept, np.array(tokens, INT32)]).reshape(batch, beams, length + 1)
        return all(finished.is_final for finished in self._finished)

    def _next_beams(self, prompt: int, candidates: NDArray) -> list[tuple[float, int, int]]:
        """Returns the score, parent row and token of a prompt's next beams, and keeps those that end."""
        strategy, finished, (_, beams, length) = self._strategy, self._finished[prompt], self.sequences.shape
        if finished.is_final:
            return [(0.0, 0, strategy.pad_token)] * beams
        continued = []
        for rank, (score, beam, token) in enumerate(candidates[prompt].tolist()):
            if token != strategy.processors.eos_token:
                continued.append((score, prompt * beams + int(beam), int(token)))
            elif rank < beams:
                self._finish(prompt, int(beam), score)
        if len(finished.kept) == beams:
            # This stops where onnxruntime does. Its window moves by only half a prompt's candidates, so each
            # prompt after the first is judged by those of earlier ones.
            best = candidates[:, :, 0].flat[prompt * beams : (prompt + 2) * beams].max()
            can_improve = finished.kept[-1].score < finished.normalised(best, length)
            finished.is_final = strategy.early_stopping or not can_improve
        return continued[:beams]

    def _finish(self, prompt: int, beam: int, logprob: float) -> None:
        rows = self._rows[prompt * self.sequences.shape[1] + beam]
        self._finished[prompt].add(logprob, self.sequences[prompt, beam].copy(), rows.copy())

    def outputs(self) -> list[TaskArray]:
        batch, beams, _ = self.sequences.shape
        for prompt, beam in np.ndindex(batch, beams):
            if not self._finished[prompt].is_final:
                self._finish(prompt, beam, self._scores.item(prompt, beam))
        best = [each for finished in self._finished for each in finished.kept[: self._returned]]
        sequences = np.full((len(best), self._request.max_length), self._strategy.pad_token, INT32)
        for sequence, hypothesis in zip(sequences, best, strict=True):
            sequence[: len(hypothesis.tokens)] = hypothesis.tokens
        nothing = np.empty(0, FLOAT32)
        return [
            sequences.reshape(batch, self._returned, -1),
            np.array([each.score for each in best], FLOAT32).reshape(batch, self._returned),
            self._step_scores() if self._strategy.outputs_scores else nothing,
            self._cross_qk(best) if self._strategy.outputs_cross_qk else nothing,
            self._steps[0].get("no speech", nothing),
        ]

    def _step_scores(self) -> TaskArray:
        """Stacks each step's scores, with zeros for the steps that an early end left out."""
        scores = [step["scores"] for step in self._steps]
        count, shape = self._request.max_length - self._request.prompt.shape[1], scores[0].shape
        return self._request.host.join(
            [*scores, np.zeros((count - len(scores), *shape), FLOAT32)], (count, *shape)
        )

    def _cross_qk(self, best: list[_Hypothesis]) -> TaskArray:
        """Returns cross QK as [batch, returned, steps, heads, frames], zero past a hypothesis's end."""
        host, leading = self._request.host, (len(self.sequences), self._returned)
        prompts, *steps = (host.resident(step["cross_qk"]) for step in self._steps)
        zeros, parts = select_row(host, prompts, 0), []
        if not steps:
            return np.empty((*leading, 0, *zeros.shape), FLOAT32)
        for hypothesis in best:
            rows = hypothesis.rows[1:].tolist()
            parts += [select_row(host, step, row) for step, row in zip(steps, rows, strict=False)]
            parts += [zeros] * (len(steps) - len(rows))
        return host.join(parts, (*leading, len(steps), *zeros.shape))
