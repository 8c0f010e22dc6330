"""Small models, and shorthands for compiling and loading them."""

import numpy as np
import onnx
from onnx import helper

import gpurt
from tests import emulator
from tests.support import CUDA, assert_same, make_model, oracle_session, present_architecture

RNG = np.random.default_rng(0)
MATRIX, BIAS = (RNG.standard_normal(shape).astype(np.float32) for shape in ((64, 48), (48,)))
X = RNG.standard_normal((3, 64)).astype(np.float32)


def layer():
    nodes = [
        helper.make_node("MatMul", ["x", "matrix"], ["t"]),
        helper.make_node("Add", ["t", "bias"], ["y"]),
    ]
    return make_model(nodes, {"x": X}, ["y"], {"matrix": MATRIX, "bias": BIAS})


def save(model, folder, external=False):
    """With `external`, the matrix goes to `weights.bin`, and the bias stays inside."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights.bin")
    return folder / "model.onnx"


def options_with(config=None):
    options = gpurt.SessionOptions()
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, str(value))
    return options


def compiler_for(source, architecture=None, config=None, **arguments):
    options = options_with(config)
    options.add_provider_for_devices([gpurt.get_virtual_device(architecture or present_architecture())], {})
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return gpurt.ModelCompiler(options, source, **arguments)


def embedded(model, **arguments):
    return compiler_for(model, embed_compiled_data_into_model=True, **arguments).compile_to_bytes()


def load(source, config=None):
    return gpurt.InferenceSession(source, options_with(config), [CUDA])


def assert_is_the_layer(session):
    assert_same(session.run(None, {"x": X}), oracle_session(layer()).run(None, {"x": X}), atol=1e-5)


def attributes_of(model):
    (node,) = (node for node in model.graph.node if node.op_type == "EPContext")
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def metadata_of(model):
    return {each.key: each.value for each in model.metadata_props}


def launches(run):
    with emulator.measure() as measured:
        run()
    return measured.kernel_launches
