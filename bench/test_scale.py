"""Loading and planning take time in proportion to a model's nodes, from 5,000 to 50,000."""

import contextlib
import gc
import itertools
import time

import numpy as np
import pytest
from onnx import helper

import gpurt
from tests import emulator
from tests.support import CPU, CUDA, make_model

SMALL, LARGE = 5_000, 50_000
FEEDS = {"x": np.ones((1, 16), np.float32)}


def chain(count):
    """A model of layers of a norm, a GEMM, a bias and an activation, each with its own weights."""
    nodes, weights = [], {}
    for layer in range(count // 4):
        x, (w, b, n, p, s) = f"y{layer - 1}" if layer else "x", (f"{name}{layer}" for name in "wbnps")
        weights |= {w: np.eye(16, dtype=np.float32), b: np.ones(16, np.float32)}
        nodes += [
            helper.make_node("RMSNormalization", [x, b], [n]),
            helper.make_node("MatMul", [n, w], [p]),
            helper.make_node("Add", [p, b], [s]),
            helper.make_node("Relu", [s], [f"y{layer}"]),
        ]
    return make_model(nodes, FEEDS, nodes[-1].output, weights, opset=23)


def wide(count):
    """A model whose branches are all live until one node reads them all."""
    nodes = [helper.make_node("Softmax", ["x"], [f"y{index}"]) for index in range(count)]
    nodes.append(helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=0))
    return make_model(nodes, FEEDS, ["y"])


def alternating(count):
    """A model whose strings send two nodes in ten to the CPU. Its last node reads from every partition."""
    nodes, results = [], []
    for index in range(count):
        op, attributes = {8: ("Cast", {"to": 8}), 9: ("Cast", {"to": 1})}.get(index % 10, ("Neg", {}))
        nodes.append(helper.make_node(op, [f"y{index - 1}" if index else "x"], [f"y{index}"], **attributes))
        results += [f"y{index}"] * (index % 10 == 9)
    return make_model([*nodes, helper.make_node("Concat", results, ["y"], axis=0)], FEEDS, ["y"])


def calls(count):
    """A model that calls one function of two nodes over and over."""
    body = [helper.make_node("Neg", ["a"], ["b"]), helper.make_node("Abs", ["b"], ["c"])]
    names = ["x", *(f"y{index}" for index in range(count // 2))]
    nodes = [helper.make_node("f", [a], [b], domain="local") for a, b in itertools.pairwise(names)]
    model = make_model(nodes, FEEDS, names[-1:])
    model.functions.append(helper.make_function("local", "f", ["a"], ["c"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model


def seconds(model, provider):
    """Returns the CPU time to load, and to run once. An emulated GPU drops the work."""
    data = model.SerializeToString()
    gc.collect()
    start = time.process_time()
    session = gpurt.InferenceSession(data, providers=[provider])
    loaded = time.process_time()
    with emulator.paused() if emulator.installed() else contextlib.nullcontext():
        session.run(None, FEEDS)
    return loaded - start, time.process_time() - loaded


@pytest.mark.parametrize(
    ("build", "provider"),
    [*itertools.product([chain, wide], [CPU, CUDA]), (alternating, CUDA), (calls, CPU)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_time_grows_linearly(record_property, build, provider):
    seconds(build(100), provider)  # compiles the kernels
    small, large = seconds(build(SMALL), provider), seconds(build(LARGE), provider)
    for stage, few, many in zip(("load", "first run"), small, large, strict=True):
        record_property(f"{stage} s at {SMALL:,}", few)
        record_property(f"{stage} s at {LARGE:,}", many)
        assert many / LARGE < 2 * few / SMALL, f"the {stage} takes more than twice as long for each node"
