"""IOBinding: inputs and outputs that stay where they are from one run to the next."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from gpurt import errors
from gpurt.api import dlpack, feed_advice
from gpurt.api.loaded_model import LoadedModel
from gpurt.api.value import OrtValue, array_at
from gpurt.dtypes import NDArray
from gpurt.ep import HOST, Array, MemorySpace, OutputTarget, copy_to, to_host
from gpurt.options import RunOptions
from gpurt.runtime.bound_arrays import BoundInputs

# With more arrays than this replaced between runs, examining all of them afresh costs less.
_MAX_REBOUND = 16
_Bound = TypeVar("_Bound", bound=Array | MemorySpace)


class BindingError(errors.InvalidArgument, RuntimeError):
    """An `InvalidArgument` from a binding. It is a `RuntimeError` too, as in onnxruntime."""


class BindingFail(errors.Fail, RuntimeError):
    """A `Fail` in a run with a binding."""


class _HasModel(Protocol):
    """What a binding needs of its `InferenceSession`."""

    _model: LoadedModel


class IOBinding:
    """A session's inputs and outputs, bound to host or device buffers. Use one for each thread."""

    def __init__(self, session: _HasModel) -> None:
        self._model = session._model
        self._inputs: dict[str, Array] = {}
        self._unchecked: set[str] = set()  # inputs bound since the last run
        self._bound_outputs: dict[str, int] = {}  # in the order of binding, to the model's order
        self._targets: list[OutputTarget] = [None] * len(self._model.outputs)
        self._results: Sequence[Array | None] = [None] * len(self._targets)
        # What the last run was given, kept up to date while arrays are only replaced by others.
        self._last_inputs: BoundInputs | None = None
        self._executor = self._model.executor

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _array_of(ortvalue, f"input {name!r}"))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._bind_input(name, array_at(buffer_ptr, shape, element_type, device_type, device_id))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, _array_of(ortvalue, f"output {name!r}"))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to a buffer, or with none to a device on which each run allocates it."""
        if buffer_ptr is None:
            self._bind_output(name, self._model.memory_of(device_type.lower(), device_id))
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs an element_type and a shape")
        else:
            self._bind_output(name, array_at(buffer_ptr, shape, element_type, device_type, device_id))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._unchecked.clear()
        self._last_inputs = None

    def clear_binding_outputs(self) -> None:
        self._bound_outputs.clear()
        self._last_inputs = None
        self._targets = [None] * len(self._targets)
        self._results = [None] * len(self._targets)

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs, in the order in which they were bound."""
        return [OrtValue(_own_view(array)) for array in self._output_arrays()]

    def copy_outputs_to_cpu(self) -> list[NDArray]:
        return [to_host(copy_to(array, HOST)) for array in self._output_arrays()]

    def synchronize_inputs(self) -> None:
        """Waits for work that other libraries have queued on the providers' devices."""
        for provider in self._model.providers:
            provider.ep.call("sync")

    def synchronize_outputs(self) -> None:
        """Does nothing: a run returns only when its outputs are complete."""

    def _bind_input(self, name: str, feed: Array) -> None:
        declaration = self._model.all_inputs.get(name)
        if declaration is None:
            raise BindingError(self._model.unknown_input_message(name))
        self._inputs[name] = array = _own_view(declaration.convert(feed))
        self._unchecked.add(name)
        last_inputs, index = self._last_inputs, self._model.input_index.get(name)
        if last_inputs is None or index is None:
            self._last_inputs = None
        elif array is not last_inputs[index]:
            last_inputs[index] = array
            if index not in last_inputs.rebound_inputs:
                rebound = (*last_inputs.rebound_inputs, index)
                self._mark_rebound(last_inputs, rebound, last_inputs.rebound_targets)

    def _bind_output(self, name: str, target: Array | MemorySpace) -> None:
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise BindingError(f"the buffer bound to output {name!r} is read-only")
        index = self._model.output_index.get(name)
        if index is None:
            raise BindingError(self._model.unknown_output_message(name))
        if index in self._model.containers and self._model.outputs[index].value.type is not None:
            raise BindingError(f"the output {name!r} is not a plain tensor, so only `run` can return it")
        self._bound_outputs[name] = index
        last_inputs, former = self._last_inputs, self._targets[index]
        self._targets[index] = _own_view(target)
        if last_inputs is not None and self._targets[index] is not former:
            if former is None or isinstance(former, MemorySpace) or isinstance(target, MemorySpace):
                self._last_inputs = None
            elif index not in last_inputs.rebound_targets:
                rebound = (*last_inputs.rebound_targets, index)
                self._mark_rebound(last_inputs, last_inputs.rebound_inputs, rebound)

    def _mark_rebound(
        self, last_inputs: BoundInputs, inputs: tuple[int, ...], targets: tuple[int, ...]
    ) -> None:
        """Records which inputs and outputs change between runs, so that a run rechecks only those."""
        are_few = len(inputs) + len(targets) <= _MAX_REBOUND
        self._last_inputs = BoundInputs(last_inputs, self._targets, inputs, targets) if are_few else None

    def _output_arrays(self) -> list[Array]:
        arrays = []
        for name, index in self._bound_outputs.items():
            target = self._targets[index]
            array = self._results[index] if isinstance(target, MemorySpace) else target
            if array is None:
                raise BindingError(f"the output {name!r} has no value until a run succeeds")
            arrays.append(array)
        return arrays

    def _run(self, options: RunOptions | None) -> None:
        """Checks the newly bound inputs, runs the model, and keeps its outputs."""
        model = self._model
        # Let go of the last outputs first, so that their memory can serve this run.
        self._results = [None] * len(self._targets)
        try:
            if not self._bound_outputs:
                raise errors.InvalidArgument(
                    f"no output is bound; call `bind_output({model.output_names[0]!r})` first"
                )
            for name in self._unchecked:
                model.all_inputs[name].check(self._inputs[name])
            self._unchecked.clear()
            arrays: list[Array] | None = self._last_inputs
            if arrays is None:  # a binding that is made for one run is not worth caching for
                self._executor, arrays = model.executor_and_inputs(self._inputs)
                self._last_inputs = BoundInputs(arrays, self._targets)
            self._results = model.execute(self._executor, arrays, self._targets, options)
        except errors.NonFiniteLogits:  # a RuntimeError already
            raise
        except errors.InvalidArgument as error:
            advice = feed_advice.for_failed_node(str(error), model.model, self._inputs)
            raise BindingError(f"{error}. {advice}" if advice else str(error)) from None
        except errors.Fail as error:
            raise BindingFail(str(error)) from None


def _own_view(item: _Bound) -> _Bound:
    """Returns a new view of a numpy array, which its holder cannot reshape or retype in place."""
    return item.view() if isinstance(item, np.ndarray) else item


def _array_of(value: Any, label: str) -> Array:
    """Returns the array behind an OrtValue or a DLPack producer, with no copy."""
    if isinstance(value, OrtValue):
        return value._array
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        raise TypeError(f"expected an OrtValue, not {type(value).__name__}; see OrtValue.ortvalue_from_numpy")
    return dlpack.import_array(value, label)
