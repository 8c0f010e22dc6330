"""Peak memory to load and run a 2 GB float32 model. Python itself counts."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from bench.peak_memory import ARCHITECTURE
from gpurt.llm.writer import write_seeded_model
from gpurt.llm.writer.onnx_file import DATA_FILE


def constant(name, tensor):
    return helper.make_node("Constant", [], [name], value=tensor)


def move_weights_into_constants(graph):
    while graph.initializer:
        weight = graph.initializer.pop()
        graph.node.insert(0, constant(weight.name, weight))


def move_nodes_into_a_branch(graph):
    """Wraps the graph in an If, whose other branch returns zeros and is never taken."""
    outputs = [onnx.ValueInfoProto(name=each.name) for each in graph.output]
    zeros = [constant(each.name, onnx.numpy_helper.from_array(np.float32(0))) for each in outputs]
    branches = {
        name: helper.make_graph(nodes, name, [], outputs)
        for name, nodes in (("then_branch", graph.node), ("else_branch", zeros))
    }
    for field in ("node", "value_info"):
        graph.ClearField(field)
    graph.node.append(constant("yes", onnx.numpy_helper.from_array(np.array(True))))
    graph.node.append(helper.make_node("If", ["yes"], [each.name for each in outputs], **branches))


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest would keep its own for several runs
        path = write_seeded_model(name, ARCHITECTURE, "float32")
        model = onnx.load(path)
        onnx.save(model, Path(name, "single-file.onnx"))
        move_weights_into_constants(model.graph)
        onnx.save(model, Path(name, "constants.onnx"))
        move_nodes_into_a_branch(model.graph)
        onnx.save(model, Path(name, "branch.onnx"))
        del model
        path.rename(Path(name, "external-weights.onnx"))
        yield Path(name)


@pytest.mark.parametrize(
    ("storage", "way"),
    [
        *((storage, "path") for storage in ("external-weights", "single-file", "constants", "branch")),
        ("constants", "bytes"),
        ("single-file", "context-enable"),
    ],
)
def test_peak_memory(request, record_property, runtime, folder, storage, way):
    command = [sys.executable, "-m", "bench.peak_memory", runtime.__name__, folder / f"{storage}.onnx", way]
    peak = int(
        subprocess.run(command, cwd=request.config.rootpath, stdout=subprocess.PIPE, check=True).stdout
    )
    weights = (folder / DATA_FILE).stat().st_size
    assert peak > weights, "a peak below the weights cannot have counted them"
    record_property("peak MB", peak / 1e6)
    record_property("times the weights", peak / weights)
