"""Enumerates ahead of time the plans that a group can need, with no inputs and no device.

Each dynamic size of the inputs becomes a symbol, and the group is planned for some values of them. The guards
then say which other values would take another path, so the next trials flip one guard each. A trial that
fails is retried the same way, by flipping its last guards: that is how a head size that the model declares
only by name is found. The search goes on from trials that found something new.
"""

import bisect
import contextlib
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from gpurt import dims, errors
from gpurt.dims import Guard, SymbolScope
from gpurt.ep import HOST, Array, NodeGroup, OutputTarget
from gpurt.ep.views import element_type
from gpurt.graph import declared_shape
from gpurt.plan.plan import Plan
from gpurt.plan.signature import Observation, ShapeHistory
from gpurt.prims import Node, Tensor
from gpurt.runtime.runner import GraphRunner
from gpurt.search_settings import plain_search_settings

_FIRST_SIZES = (2, 64)  # small enough for few-row kernels; large enough to survive a network's pooling
_FILLS = ((True, 1), (False, 1), (False, 0), (True, 2))
# The changes to a search's plain settings that need other kernels.
_SEARCH_VARIANTS: tuple[dict[str, float], ...] = (
    {},
    {"num_beams": 1},
    {"min_length": 2, "repetition_penalty": 2, "temperature": 2, "logits_processor": 1},
)
_BOUND = 1 << 14
_MAX_TRIALS = 256
_MAX_RUNS = 4096  # in one trial, whose loops see made-up conditions
_GUARDS_TO_RETRY = 3
_TRIAL_ERRORS = (
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
    errors.Fail,
)


class _SizeTrial(NamedTuple):
    sizes: tuple[int, ...]
    fill: tuple[bool, int]  # the value of every boolean, and of every number, that the host reads
    search_variant: int


class _DynamicSize(NamedTuple):
    position: int  # among a trial's sizes
    offset: int = 0  # added to that size


def _fill_in(shape: Sequence[int | _DynamicSize], sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Returns `shape` with each dynamic size replaced by its entry in `sizes`."""
    return tuple(
        sizes[each.position] + each.offset if isinstance(each, _DynamicSize) else each for each in shape
    )


def _required_shape(value: ir.Value) -> tuple[int | str | None, ...]:
    """Returns an input's declared shape, with any sizes that only a search node's encoder declares."""
    shape = declared_shape(value) or ()
    for node, position in value.uses():
        encoder = node.attributes.get("encoder") if position == 0 else None
        inputs = encoder.value.inputs if encoder and isinstance(encoder.value, ir.Graph) else ()
        if inputs and len(fixed := declared_shape(inputs[0]) or ()) == len(shape):
            return tuple(
                size if isinstance(size, int) else own for size, own in zip(fixed, shape, strict=True)
            )
    return shape


class _EndlessLoop(Exception):
    """Ends a trial whose loop does not terminate on made-up data."""


class PlanEnumerator:
    """A stand-in backend that searches over input sizes, and shows each plan to `examine`.

    `examine` returns whether the plan held anything new.
    """

    name = "enumeration"

    def __init__(
        self, group: NodeGroup, declines_fused: Callable[[Node], str | None], examine: Callable[[Plan], bool]
    ) -> None:
        self._group, self.declines_fused, self._examine = group, declines_fused, examine
        self._axes: dict[Hashable, int] = {}  # the first axis on which each open size appears
        names = {size for value in group.inputs for size in declared_shape(value) or ()}
        self._settings = plain_search_settings({value.name or "": () for value in group.inputs}).keys()
        self._shapes = {value: self._number_dynamic_sizes(value, names) for value in group.inputs}
        self._is_new, self._fill, self._runs = False, _FILLS[0], 0
        self.failure: str | None = None  # until a trial succeeds, why the last one did not

    def explore(self) -> None:
        """Runs the search. It leaves a reason in `failure` if no sizes could be planned."""
        for value in self._group.inputs:
            if declared_shape(value) is None or element_type(value) is None:
                self.failure = f"{value.name!r} is not a tensor of a declared rank"
                return
        pending = deque(
            _SizeTrial((size,) * len(self._axes), fill, variant)
            for fill in _FILLS
            for size in _FIRST_SIZES
            for variant in range(len(_SEARCH_VARIANTS) if self._settings else 1)
        )
        tried: set[_SizeTrial] = set()
        seen: set[Hashable] = set()
        planned: list[_SymbolicHistory] = []
        while pending and len(tried) < _MAX_TRIALS:
            trial = pending.popleft()
            if trial in tried or any(each.covers(trial.sizes) for each in planned):
                continue
            tried.add(trial)
            symbols = _SymbolicHistory(self._shapes, trial.sizes)
            error = self._plan(trial, symbols)
            guards = list(symbols.scope.guards)
            neighbours: list[tuple[int, ...]] = []
            if error is None:
                planned.append(symbols)
                self.failure = None
                neighbours += symbols.sizes_violating(guard for guard in guards if guard not in seen)
                seen.update(guards)
                if (ones := tuple(size == 1 for size in trial.sizes)) not in seen and 0 not in trial.sizes:
                    seen.add(ones)
                    neighbours += self._with_constant_size(trial.sizes, 1)
                if self._is_new:
                    neighbours += self._with_constant_size(trial.sizes, 1)
                    neighbours += self._with_constant_size(trial.sizes, 0)
                    self._plan_variations(trial)
            elif (refusal := (error.partition(": ")[0], *guards[-1:])) not in seen and 0 not in trial.sizes:
                seen.add(refusal)
                neighbours += symbols.sizes_violating(guards[-_GUARDS_TO_RETRY:])
                if not planned:
                    self.failure = error
                    neighbours += self._with_constant_size(trial.sizes, 1)
            pending += (trial._replace(sizes=sizes) for sizes in neighbours)

    def prepare(self, plan: Plan) -> "_FakeExecutable":
        self._is_new |= self._examine(plan)
        return _FakeExecutable(plan, self._fake_array)

    def _number_dynamic_sizes(self, value: ir.Value, names: Container[object]) -> list[int | _DynamicSize]:
        """Returns an input's declared shape, numbering its dynamic sizes. Equal names share a number.

        So does a size named "n + 1", if "n" is among `names`.
        """
        sizes: list[int | _DynamicSize] = []
        for axis, size in enumerate(_required_shape(value)):
            if isinstance(size, int) or value.name in self._settings:
                sizes.append(size if isinstance(size, int) else 1)
                continue
            name: Hashable = size if size and any(map(str.isalpha, size)) else (value, axis)
            base = (size or "").removesuffix(" + 1")
            name, offset = (base, 1) if base != size and base and base in names else (name, 0)
            self._axes.setdefault(name, axis)
            sizes.append(_DynamicSize(list(self._axes).index(name), offset))
        return sizes

    def _with_constant_size(self, sizes: tuple[int, ...], constant: int) -> Iterator[tuple[int, ...]]:
        """Yields `sizes` with one dynamic size at a time set to `constant`, which is 0 or 1.

        Those are never symbols, so no guard leads to them. Unnamed sizes on the same axis change together.
        """
        moves: dict[Hashable, set[int]] = {}
        for index, (name, axis) in enumerate(self._axes.items()):
            moves.setdefault(name if isinstance(name, str) else axis, set()).add(index)
        for moved in moves.values():
            yield tuple(constant if index in moved else size for index, size in enumerate(sizes))

    def _plan_variations(self, trial: _SizeTrial) -> None:
        """Also plans a trial with static shapes, as a first run does, and for subsets of the outputs."""
        self._plan(trial, ShapeHistory())
        count = len(self._group.outputs)
        for wanted in (range(1), range(1, count)) if count > 1 else ():
            self._plan(trial, _SymbolicHistory(self._shapes, trial.sizes), wanted)

    def _plan(self, trial: _SizeTrial, history: ShapeHistory, wanted: range | None = None) -> str | None:
        """Runs the group on fake inputs of the trial's sizes, and returns the error message if it fails."""
        self._is_new, self._fill, self._runs = False, trial.fill, 0
        shapes = {value.name or "": _fill_in(shape, trial.sizes) for value, shape in self._shapes.items()}
        settings = plain_search_settings(shapes) | _SEARCH_VARIANTS[trial.search_variant]
        inputs = [
            np.full(shapes[value.name], settings[value.name], element_type(value))
            if value.name in self._settings
            else self._fake_array(_fill_in(shape, trial.sizes), element_type(value))
            for value, shape in self._shapes.items()
        ]
        targets = [
            HOST if wanted is None or index in wanted else None for index in range(len(self._group.outputs))
        ]
        try:
            with contextlib.suppress(_EndlessLoop):
                GraphRunner.of(self._group, self, HOST, history)(inputs, targets)
        except _TRIAL_ERRORS as error:
            return str(error)
        return None

    def _fake_array(self, shape: Sequence[int], dtype: np.dtype | None) -> Array:
        """Returns an array of the trial's fill value that takes no memory."""
        self._runs += 1
        if self._runs > _MAX_RUNS:
            raise _EndlessLoop
        return np.broadcast_to(np.array(self._fill[dtype != np.bool_], dtype), shape)


class _FakeExecutable(NamedTuple):
    """An executable that computes nothing, and returns fake outputs of the right shapes."""

    plan: Plan
    fake_array: Callable[[Sequence[int], np.dtype], Array]

    def run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        def fake(tensor: Tensor) -> Array:
            return self.fake_array(dims.evaluate_shape(tensor.shape, symbol_values), tensor.dtype)

        return [None if tensor is None else fake(tensor) for tensor in self.plan.outputs]

    def describe(self) -> Iterable[str]:
        return ()


class _SymbolicHistory(ShapeHistory):
    """A shape history that makes every dynamic size a symbol from the first trace on."""

    def __init__(
        self, shapes: Mapping[ir.Value, Sequence[int | _DynamicSize]], sizes: tuple[int, ...]
    ) -> None:
        super().__init__()
        self._shapes: dict[Hashable, Any] = {("shape", value): shape for value, shape in shapes.items()}
        self._sizes = sizes
        self._symbolic = [index for index, size in enumerate(sizes) if size > 1]
        self._reads_data = False
        self.scope = SymbolScope()  # of the trace from the group's inputs

    def generalise(self, observed: Mapping[Hashable, Observation], scope: SymbolScope) -> list[Observation]:
        """Returns patterns in which every dynamic size above 1 is a symbol."""
        if {name for name in observed if name[0] == "shape"} != self._shapes.keys() or scope.symbols:  # type: ignore[index]
            self._reads_data = True
            # What follows a read is planned for any size, and `_plan_variations` plans it for fixed ones.
            self._changing.update(
                (name, len(each), axis)
                for name, each in observed.items()
                for axis in self._dynamic_axes(name, each)
            )
            return super().generalise(observed, scope)
        self.scope = scope
        self._reads_data |= len(observed) > len(self._shapes)
        sizes = [scope.symbol(size, _BOUND) if size > 1 else size for size in self._sizes]
        return [_fill_in(self._shapes[x], sizes) if x in self._shapes else observed[x] for x in observed]

    def _dynamic_axes(self, name: Any, each: Observation) -> list[int]:
        """Returns the positions in a shape or a value that may change between runs."""
        if name in self._shapes:
            return [axis for axis, size in enumerate(self._shapes[name]) if isinstance(size, _DynamicSize)]
        return list(range(len(each))) if name[0] == "value" else []

    def covers(self, sizes: tuple[int, ...]) -> bool:
        """Whether the plan that was traced with these symbols is valid for `sizes` too."""
        if self._reads_data or any(min(a, 2) != min(b, 2) for a, b in zip(sizes, self._sizes, strict=True)):
            return False
        symbol_values = self.scope.append_derived([sizes[index] for index in self._symbolic])
        return all(guard.holds(symbol_values) for guard in self.scope.guards)

    def sizes_violating(self, guards: Iterable[Guard]) -> list[tuple[int, ...]]:
        """Returns sizes near the current ones that violate each of the guards."""
        return [sizes for guard in guards for sizes in self._nearest_violations(guard)]

    def _nearest_violations(self, guard: Guard) -> Iterator[tuple[int, ...]]:
        """Yields the nearest sizes that violate the guard, changing one size at a time."""
        for index in self._symbolic:

            def moved(size: int, index: int = index) -> tuple[int, ...]:
                return (*self._sizes[:index], size, *self._sizes[index + 1 :])

            def value(size: int) -> int:
                return guard.value(self.scope.append_derived([moved(size)[each] for each in self._symbolic]))

            sign = 1 if value(_BOUND) >= value(1) else -1
            root = bisect.bisect_left(range(_BOUND), 0, 1, key=lambda size: sign * value(size))
            nearby = (root, root - 1, root + 1, self._sizes[index] + 1)
            for size in (each for each in nearby if 1 <= each <= _BOUND):
                if not guard.holds(self.scope.append_derived([moved(size)[each] for each in self._symbolic])):
                    yield moved(size)
                    break
