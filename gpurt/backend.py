"""ONNX's backend interface, `onnx.backend.base.Backend`, as functions of this module.

A device is `CPU`, `CUDA` or `CUDA:<index>`. Under CUDA, a node that the GPU declines runs on the CPU.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

import gpurt
from gpurt import dtypes, errors

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class PreparedModel(BackendRep):
    def __init__(self, session: gpurt.InferenceSession) -> None:
        self.session = session
        self._inputs = [each.name for each in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [each.name for each in session.get_outputs()])

    def run(self, inputs: Any, **ignored: Any) -> tuple[Any, ...]:
        """Runs the model. Inputs go by name or in order; outputs can be indexed either way."""
        return self._outputs(*self.session.run(None, _feeds_by_name(self._inputs, inputs)))


def supports_device(device: str) -> bool:
    return _provider_for_device(device) is not None


def prepare(
    model: onnx.ModelProto | str | bytes,
    device: str = "CPU",
    *,
    sess_options: gpurt.SessionOptions | None = None,
    **ignored: Any,  # ONNX's runner passes its own settings, such as tolerances
) -> PreparedModel:
    provider = _provider_for_device(device)
    if provider is None:
        raise errors.InvalidArgument(f"there is no device {device!r} here")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return PreparedModel(gpurt.InferenceSession(source, sess_options, [provider]))


def is_compatible(model: onnx.ModelProto | str | bytes, device: str = "CPU", **options: Any) -> bool:
    """Returns whether the model loads, which needs a known operator and attributes for every node."""
    try:
        prepare(model, device, **options)
    except (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented):
        return False
    return True


def run_model(
    model: onnx.ModelProto | str | bytes, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,  # types and shapes, which gpurt works out
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node on a tensor for each of its named inputs. The opset is the newest by default."""
    feeds = _feeds_by_name([name for name in node.input if name], inputs)
    graph = helper.make_graph(
        [node],
        node.op_type,
        [_value_info(name, np.asarray(feed)) for name, feed in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
    opset = helper.make_opsetid(node.domain, opset_version or newest)
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)


def _provider_for_device(device: str) -> tuple[str, dict[str, str]] | None:
    if device == "CPU":
        return _CPU, {}
    match = re.fullmatch(r"CUDA(?::(\d+))?", device)
    if match is None:
        return None
    options = {"device_id": match[1] or "0"}
    usable = [each.ep_options.get("device_id") for each in gpurt.get_ep_devices() if each.ep_name == _CUDA]
    return (_CUDA, options) if options["device_id"] in usable else None


def _feeds_by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(inputs) != len(names):
        raise errors.InvalidArgument(f"there are {len(inputs)} values for the inputs {list(names)}")
    return dict(zip(names, inputs, strict=True))


def _value_info(name: str, array: dtypes.NDArray) -> onnx.ValueInfoProto:
    dtype = dtypes.STRING if array.dtype.kind == "U" else array.dtype
    return helper.make_tensor_value_info(name, dtypes.to_onnx(dtype), array.shape)
