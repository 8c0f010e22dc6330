"""Builds small models, and runs them on gpurt and on onnxruntime.

This package holds whatever tests and benchmarks share, and imports no other test folder.
"""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gpurt

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


def declare(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_model(nodes, inputs, outputs, constants=None, opset=21):
    """Returns a model. `inputs` maps names to example arrays, whose dtype and rank are declared."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [declare(name, array.dtype, [None] * array.ndim) for name, array in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def parse_model(graph, opset=21):
    """A model from a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "{MICROSOFT}": 1]>\n{graph}'
    )


def single_node(op_type, *inputs, outputs=1, constant=(), opset=21, domain="", **attributes):
    """A model and its feeds. An input of None is omitted, and those indexed by `constant` become weights."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    constants = {
        names[index]: arrays.pop(names[index]) for index in constant if index < len(names) and names[index]
    }
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, name="node", domain=domain, **attributes)
    return make_model([node], arrays, results, constants, opset), arrays


def session(model, provider, config=None):
    """Returns a gpurt session. On CUDA, no node may fall back to the CPU."""
    options = gpurt.SessionOptions()
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    if provider == CUDA:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return gpurt.InferenceSession(_source(model), options, providers=[provider])


def run(model, feeds, provider):
    return session(model, provider).run(None, feeds)


def import_onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def oracle_session(model, config=None):
    """Returns a single-threaded onnxruntime session on the CPU."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(_source(model), options, providers=[CPU])


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Lists of arrays agree in type and shape, floats within the tolerances and the rest exactly."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if "float" in wanted.dtype.name:
            np.testing.assert_allclose(
                got.astype(np.float64), wanted.astype(np.float64), rtol=rtol, atol=atol
            )
        else:
            np.testing.assert_array_equal(got, wanted)


def assert_matches_onnxruntime(model, feeds, provider, **tolerances):
    assert_same(run(model, feeds, provider), oracle_session(model).run(None, feeds), **tolerances)


def present_architecture():
    """The first CUDA device's, such as `sm_90`."""
    device = next(each for each in gpurt.get_ep_devices() if each.ep_name == CUDA)
    return "sm_" + device.device.metadata["compute_capability"].replace(".", "")


def note_kinds(session):
    """The kinds of note on the plans that the session's runs have made."""
    plans = session.explain().plans
    assert plans
    return {note.kind for plan in plans for note in plan.notes}


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def move_caches(monkeypatch, root, *names):
    """Moves only the named disk caches under `root`, so that the test still finds compiled kernels."""
    from gpurt.caches import DiskCache

    usual = DiskCache.folder.fget
    monkeypatch.setattr(
        DiskCache,
        "folder",
        property(lambda cache: root / cache.name if cache.name in names else usual(cache)),
    )
