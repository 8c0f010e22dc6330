"""Runs a group that a plugin compiled, and checks its outputs against what ONNX infers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.dtypes import DType
from gpurt.ep import Array, NodeGroup, PlanReport
from gpurt.ep.provider import NodeComputeInfo
from gpurt.ep.views import element_type
from gpurt.graph import declared_shape, inference
from gpurt.providers.computes.base import PluginCompute
from gpurt.providers.hooks import PluginHooks
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.custom.catalog import NodeInfo
from gpurt.runtime.custom.kernel import check_result


class _FunctionComputeInfo:
    """Adapts a plain function to the `NodeComputeInfo` interface."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def compute(self, state: Any, inputs: Sequence[Array], context: Any) -> Any:
        return self._function(*inputs)


class FusedCompute(PluginCompute):
    def __init__(
        self,
        group: NodeGroup,
        provider: SessionProvider,
        info: Any,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
    ) -> None:
        super().__init__(group, provider)
        self._inputs, self._outputs = inputs, outputs
        target = _FunctionComputeInfo(info) if callable(info) and not hasattr(info, "compute") else info
        self._info: PluginHooks = provider.ep.child(target, NodeComputeInfo)
        provider.ep.expect(
            "compile", self._info.offers("compute"), f"returned {info!r}, which cannot compute"
        )
        for value in group.operands(with_constants=True):
            if value in group.constants and value not in inputs:  # a dropped weight has to fit all the same
                provider.resources.narrowed(group.constants[value], repr(value.name))
        self._weights |= {value: self._store_weight(value) for value in inputs if value in group.constants}
        self._state = [self._info.call("create_state", provider.resources)]
        provider.releases.callback(_release_state, self._info, self._state)
        self._infer_shapes = functools.lru_cache(maxsize=256)(
            functools.partial(_infer_shapes, group, outputs)
        )

    def reports(self) -> list[PlanReport]:
        return [PlanReport(self._name, (), (", ".join(node.op_type for node in self._group.nodes),), ())]

    def _compute(self, arrays: dict[ir.Value, Array], in_flight: list[Array]) -> None:
        expected_shapes = self._infer_shapes(tuple((array.dtype, array.shape) for array in arrays.values()))
        inputs = [
            self._weights[x] if x in self._weights else self._to_provider(x, arrays[x], in_flight)
            for x in self._inputs
        ]
        in_flight += inputs
        results = self._info.call("compute", self._state[0], inputs, self._resources)
        results = results if isinstance(results, list | tuple) else [results]
        count = len(self._outputs)
        self._info.expect(
            "compute", len(results) == count, f"returned {len(results)} outputs, and not {count}"
        )
        for value, array, shape in zip(self._outputs, results, expected_shapes, strict=True):
            dtype = element_type(value)
            stored = None if dtype is None else self._resources.stored_type(dtype)
            check_result(self._info.culprit("compute"), value.name or "", array, self._kinds, stored, shape)
            arrays[value] = array


def _release_state(info: PluginHooks, state: list[Any]) -> None:
    info.release("release_state", state.pop())


def _infer_shapes(
    group: NodeGroup, outputs: Sequence[ir.Value], inputs: tuple[tuple[DType, tuple[int, ...]], ...]
) -> list[Sequence[Any] | None]:
    """Returns the output shapes that ONNX infers for these inputs, or else the declared ones."""
    types = (inference.tensor_type(dtypes.to_onnx(dtype), shape) for dtype, shape in inputs)
    known = dict(zip(group.inputs, types, strict=True))
    for node in group.nodes:
        if node in group.redefined:
            _infer_custom_outputs(node, group, known)
        else:
            inference.infer_outputs(node, group.opsets, known, group.constants)
    inferred = {value: inference.shape_of(known, value) for value in outputs}
    return [declared_shape(value) if inferred[value] is None else inferred[value] for value in outputs]


def _infer_custom_outputs(node: ir.Node, group: NodeGroup, known: inference.KnownTypes) -> None:
    """Adds a custom node's output shapes to `known`, if its shape inferrer can tell them."""
    definition = group.redefined[node]
    node_info = NodeInfo.of(node, group.constants, definition.schema)
    shapes: list[Any] = [
        fixed if value is None or value in group.constants else inference.shape_of(known, value)
        for value, fixed in zip(node.inputs, node_info.fixed_shapes, strict=True)
    ]
    present = (shape for value, shape in zip(node.inputs, shapes, strict=True) if value is not None)
    is_known = all(shape is not None and None not in shape for shape in present)
    if definition.shape_inferrer is not None and is_known:
        with contextlib.suppress(errors.Fail):  # it may want a value that only a kernel is given
            inferred = node_info.infer_shapes(definition.shape_inferrer, shapes, node_info.constants)
            for value, shape in zip(node.outputs, inferred, strict=True):
                known[value] = inference.tensor_type(value.dtype or 0, shape)
