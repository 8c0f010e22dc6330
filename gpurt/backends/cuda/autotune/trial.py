"""Lowers each candidate for one problem on its own, at the concrete sizes of the run being planned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpurt import dims
from gpurt.backends.cuda.autotune.tolerance import Tolerance
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.select import Selection
from gpurt.backends.cuda.steps import Argument, Launch, Pointer, Step, TensorMap, WeightBuffer, weight_buffers
from gpurt.backends.cuda.variants import KernelCandidate
from gpurt.dtypes import NDArray
from gpurt.plan.views import Buffer, StridedView

_SMALL_WEIGHT_BYTES = 1 << 16
_MOST_CHAINED_LAYERS = 4


@dataclass(frozen=True, eq=False)
class LoweredCandidate:
    """A candidate's steps, with no symbol left in their arguments."""

    candidate: KernelCandidate
    steps: Sequence[Step]
    outputs: Sequence[StridedView]
    messages: Sequence[str]  # of its checks

    @property
    def name(self) -> str:
        return str(self.candidate)

    @property
    def kernels(self) -> list[CudaKernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @property
    def large_weights(self) -> set[bytes]:
        """The keys of the large weights that it reads, which tell how it packs them."""
        return {each.constant.key for each in weight_buffers(self.steps) if each.nbytes > _SMALL_WEIGHT_BYTES}


class TuningTrial:
    """The candidates that the autotuner compares for one tuning key, with their inputs and tolerance."""

    def __init__(
        self, selections: Sequence[Selection], builder: StepBuilder, rejected: Mapping[str, str]
    ) -> None:
        """`builder` has lowered the plan, and `selections` are the layers that share the tuning key."""
        selection, *self._other_layers = selections[:_MOST_CHAINED_LAYERS]
        self._builder = builder
        family, node, target = selection.family, selection.node, builder.target
        assert node is not None
        self.key, self.work = selection.key, selection.problem.work()
        self.target = target
        self.symbol_values = builder.plan.scope.traced_values
        self.tolerance = Tolerance.of(node, target)
        self.rejected = dict(rejected)
        self.is_checked = False  # the first of the programs has agreed with the general variant

        fed = {tensor: builder.view(tensor) for tensor in node.operands if tensor.constant is None}
        samples = family.sample_inputs(node, self.symbol_values)
        self.inputs: list[tuple[StridedView, NDArray | None]] = [
            (view, samples.get(x))
            for x, view in fed.items()
            if not isinstance(view.buffer, WeightBuffer)  # as a constant's slice of a changing length is
        ]

        self.trimmed_bytes = {
            builder.view(output).buffer: nbytes
            for output, nbytes in family.sampled_bytes(node, self.symbol_values).items()
            if output in builder.plan.in_place
        }

        def lowered(candidate: KernelCandidate) -> LoweredCandidate:
            fork = selection.emit_in_fork(builder, candidate)
            outputs = list(map(fork.view, node.outputs))
            steps = [_frozen_step(step, self.symbol_values, {}) for step in fork.steps]
            return LoweredCandidate(candidate, steps, outputs, [message for _, message in fork.failures])

        candidates = family.candidates(selection.problem, target)
        general = family.general(candidates)
        self.general, programs = lowered(general), []
        for candidate in candidates:
            try:
                programs.append(self.general if candidate is general else lowered(candidate))
            except Exception as error:  # a mistake in a candidate that nobody chose must not fail the run
                self.rejected[str(candidate)] = f"it cannot be lowered: {error!r}"
        self.programs = [  # in heuristic order
            each
            for each in programs
            if each is self.general
            or (each.name not in self.rejected and all(map(target.can_launch, each.kernels)))
        ]

    @property
    def fallback(self) -> LoweredCandidate:
        """The candidate to run if none could be checked: the best without self-tested features."""
        return next(each for each in self.programs if not each.candidate.is_self_tested)

    def challengers(self, most: int | None) -> list[LoweredCandidate]:
        """Returns the candidates to time against the first. They must pack the weights as it does."""
        first, *others = self.programs
        return [each for each in others if each.large_weights == first.large_weights][: most and most - 1]

    def across_layers(self, program: LoweredCandidate) -> list[Sequence[Step]]:
        """Repeats the program on a few layers' weights, so that launches overlap and L2 hides nothing."""
        own, chain = weight_buffers(program.steps), [program.steps]
        for layer in self._other_layers if program.large_weights else ():
            theirs = weight_buffers(layer.emit_in_fork(self._builder, program.candidate).steps)
            if [each.nbytes for each in theirs] == [each.nbytes for each in own]:
                swapped = dict(zip(own, theirs, strict=True))
                chain.append([_frozen_step(step, self.symbol_values, swapped) for step in program.steps])
        return chain

    def reject(self, program: LoweredCandidate, reason: str) -> None:
        self.programs.remove(program)
        self.rejected[program.name] = reason


def _frozen_step(step: Step, symbol_values: Sequence[int], swapped: Mapping[Any, Buffer]) -> Step:
    """Returns the step with its symbols evaluated, and its buffers replaced as in `swapped`."""

    def frozen(argument: Argument) -> Argument:
        if isinstance(argument, tuple):
            return tuple(map(frozen, argument))
        if isinstance(argument, TensorMap):
            argument = replace(argument, shape=dims.evaluate_shape(argument.shape, symbol_values))
        if isinstance(argument, Pointer):
            buffer = swapped.get(argument.buffer, argument.buffer)
            return replace(argument, buffer=buffer, offset=dims.evaluate(argument.offset, symbol_values))
        return dims.evaluate(argument, symbol_values) if isinstance(argument, dims.Sym) else argument

    return replace(step, arguments=tuple(map(frozen, step.arguments)))
