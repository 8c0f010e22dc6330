"""One problem's candidates, each lowered alone and frozen at the sizes of the run that is being planned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpurt import dims
from gpurt.backends.cuda.autotune.tolerance import Tolerance
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.select import Selection
from gpurt.backends.cuda.steps import Argument, Launch, Pointer, Step, TensorMap, WeightBuffer, weight_buffers
from gpurt.backends.cuda.variants import Candidate
from gpurt.dtypes import NDArray
from gpurt.plan.views import Buffer, View

_SMALL_WEIGHT_BYTES = 1 << 16
_MOST_CHAINED_LAYERS = 4


@dataclass(frozen=True, eq=False)
class Program:
    """A candidate's steps, with no symbol left in their arguments."""

    candidate: Candidate
    steps: Sequence[Step]
    outputs: Sequence[View]
    messages: Sequence[str]  # of its checks

    @property
    def name(self) -> str:
        return str(self.candidate)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @property
    def large_weights(self) -> set[bytes]:
        return {each.recipe.key for each in weight_buffers(self.steps) if each.nbytes > _SMALL_WEIGHT_BYTES}


class Trial:
    def __init__(
        self, selections: Sequence[Selection], builder: StepBuilder, rejected: Mapping[str, str]
    ) -> None:
        """`builder` has lowered the plan, and `selections` pose one problem."""
        selection, *self._other_layers = selections[:_MOST_CHAINED_LAYERS]
        self._builder = builder
        family, node, target = selection.family, selection.node, builder.target
        assert node is not None
        self.key, self.work = selection.key, selection.problem.work()
        self.target = target
        self.atoms = builder.plan.scope.traced_values
        self.tolerance = Tolerance.of(node, target)
        self.rejected = dict(rejected)
        self.is_checked = False  # the first of the programs has agreed with the general variant

        fed = {tensor: builder.view(tensor) for tensor in node.operands if tensor.constant is None}
        samples = family.sample_inputs(node, self.atoms)
        self.inputs: list[tuple[View, NDArray | None]] = [
            (view, samples.get(x))
            for x, view in fed.items()
            if not isinstance(view.buffer, WeightBuffer)  # as a constant's slice of a changing length is
        ]

        def lowered(candidate: Candidate) -> Program:
            fork = selection.emitted(builder, candidate)
            outputs = list(map(fork.view, node.outputs))
            steps = [_frozen_step(step, self.atoms, {}) for step in fork.steps]
            return Program(candidate, steps, outputs, fork.messages)

        candidates = family.candidates(selection.problem, target)
        general = family.general(candidates)
        self.general, programs = lowered(general), []
        for candidate in candidates:
            try:
                programs.append(self.general if candidate is general else lowered(candidate))
            except Exception as error:  # a mistake in a candidate that nobody chose must not fail the run
                self.rejected[str(candidate)] = f"it cannot be lowered: {error!r}"
        self.programs = [  # the estimate first
            each
            for each in programs
            if each is self.general
            or (each.name not in self.rejected and all(map(target.can_launch, each.kernels)))
        ]

    @property
    def fallback(self) -> Program:
        """What to run where nothing could be checked."""
        return next(each for each in self.programs if not each.candidate.is_self_tested)

    def rivals(self, most: int | None) -> list[Program]:
        """To be timed against the first. One that packs the weights otherwise would keep a second copy."""
        first, *others = self.programs
        return [each for each in others if each.large_weights == first.large_weights][: most and most - 1]

    def chained(self, program: Program) -> list[Sequence[Step]]:
        """The program on each of a few layers' weights, so that launches overlap and L2 helps none."""
        own, chain = weight_buffers(program.steps), [program.steps]
        for layer in self._other_layers if program.large_weights else ():
            theirs = weight_buffers(layer.emitted(self._builder, program.candidate).steps)
            if [each.nbytes for each in theirs] == [each.nbytes for each in own]:
                swapped = dict(zip(own, theirs, strict=True))
                chain.append([_frozen_step(step, self.atoms, swapped) for step in program.steps])
        return chain

    def reject(self, program: Program, reason: str) -> None:
        self.programs.remove(program)
        self.rejected[program.name] = reason


def _frozen_step(step: Step, atoms: Sequence[int], swapped: Mapping[Any, Buffer]) -> Step:
    def frozen(argument: Argument) -> Argument:
        if isinstance(argument, tuple):
            return tuple(map(frozen, argument))
        if isinstance(argument, TensorMap):
            argument = replace(argument, shape=dims.evaluate_shape(argument.shape, atoms))
        if isinstance(argument, Pointer):
            buffer = swapped.get(argument.buffer, argument.buffer)
            return replace(argument, buffer=buffer, offset=dims.evaluate(argument.offset, atoms))
        return dims.evaluate(argument, atoms) if isinstance(argument, dims.Sym) else argument

    return replace(step, arguments=tuple(map(frozen, step.arguments)))
