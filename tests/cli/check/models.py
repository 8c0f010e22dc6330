"""Small models for the tests of `gpurt check`."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import parse_model


def save(text, path="m.onnx", **weights):
    model = parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    onnx.save(model, path)


def save_mlp(path="source.onnx", outlier=0, gemm=False):
    """Four layers of 32 units, and `x.npy`. The weights of `fc1` have an outlier, which meets a zero."""
    random, nodes, weights = np.random.default_rng(0), [], {}
    for n in range(4):
        weights |= {f"w{n}": random.normal(0, 0.25, (32, 32)), f"b{n}": random.normal(0, 0.1, 32)}
        if gemm:
            nodes.append(f"[fc{n}] a{n} = Gemm(h{n}, w{n}, b{n})")
        else:
            nodes.append(f"[fc{n}] m{n} = MatMul(h{n}, w{n})  [bias{n}] a{n} = Add(m{n}, b{n})")
        nodes.append(f"[relu{n}] h{n + 1} = Relu(a{n})")
    weights["w0"][:, 0], weights["b0"][0], weights["w1"][0] = 0, 0, outlier
    text = f"g (float[n, 32] h0) => (float[n, 32] h4) {{ {' '.join(nodes)} }}"
    save(text, path, **{name: np.float32(each) for name, each in weights.items()})
    np.save("x.npy", random.normal(size=(64, 32)).astype(np.float32))


def edit(source, target, change, **options):
    model = onnx.load(source)
    change(model.graph)
    onnx.save(model, target, **options)


def change_weights(graph, **changes):
    for each in graph.initializer:
        if each.name in changes:
            each.CopyFrom(numpy_helper.from_array(changes[each.name](numpy_helper.to_array(each)), each.name))


def rename_tensors(graph, names):
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for each in (*graph.input, *graph.output, *graph.value_info):
        each.name = names.get(each.name, each.name)
