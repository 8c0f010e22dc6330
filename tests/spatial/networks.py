"""Seeded convolutional networks, and their plans on devices other than the one at hand."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt.backends.cuda import lowering as cuda_lowering
from gpurt.backends.cuda.steps import Launch
from tests.builds import Lowered, kernel_names, target_of
from tests.support import CUDA, make_model

COPIED = "0"  # the IM2COL of a convolution whose input arrives by asynchronous copies


class Net:
    """Writes a graph tersely. Weights are drawn as float16, so every type has the same."""

    def __init__(self, dtype=np.float32, seed=0):
        self.dtype, self.rng, self.nodes, self.constants = dtype, np.random.default_rng(seed), [], {}

    def __call__(self, op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def normal(self, *shape, deviation=1.0):
        return (self.rng.standard_normal(shape) * deviation).astype(np.float16).astype(self.dtype)

    def conv(self, x, inputs, outputs, size=1, stride=1, *, group=1, rank=2):
        k = inputs // group * size**rank
        weights = self.normal(outputs, inputs // group, *[size] * rank, deviation=k**-0.5)
        geometry = {"pads": [size // 2] * 2 * rank, "strides": [stride] * rank, "group": group}
        return self("Conv", x, weights, self.normal(outputs, deviation=0.1), **geometry)

    def batch_norm(self, x, channels):
        scale, variance = self.rng.integers(32, 96, (2, channels)).astype(self.dtype) / 64
        return self("BatchNormalization", x, scale, *self.normal(2, channels, deviation=0.1), variance)

    def model(self, shape, *outputs):
        """Its input is `x`, with the sizes of `shape` that are not None."""
        model = make_model(self.nodes, {"x": np.empty([0] * len(shape), self.dtype)}, outputs, self.constants)
        for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
            if size is not None:
                dim.dim_value = size
        return model

    def _constant(self, value):
        self.constants[f"c{len(self.constants)}"] = np.asarray(value)
        return f"c{len(self.constants) - 1}"


def resnet(dtype, *, is_folded, width=64, stages=(3, 4, 6, 3)):
    """ResNet-50 v1.5. An exporter that folds its batch norms leaves only biases."""
    net = Net(dtype)

    def layer(x, inputs, outputs, *geometry):
        y = net.conv(x, inputs, outputs, *geometry)
        return y if is_folded else net.batch_norm(y, outputs)

    x, inputs = net("Relu", layer("x", 3, width, 7, 2)), width
    x = net("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            narrow, stride = width << stage, 2 if stage and not block else 1
            y = net("Relu", layer(net("Relu", layer(x, inputs, narrow)), narrow, narrow, 3, stride))
            y = layer(y, narrow, 4 * narrow)
            x = net("Relu", net("Add", y, x if block else layer(x, inputs, 4 * narrow, 1, stride)))
            inputs = 4 * narrow
    features = net("Flatten", net("GlobalAveragePool", x))
    head = net.normal(10, inputs, deviation=inputs**-0.5)
    return net.model((None, 3, None, None), net("Gemm", features, head, net.normal(10), transB=1))


def mobilenet(dtype):
    """Two inverted residuals, the second with a stride and a squeeze and excitation."""
    net = Net(dtype)
    x = net("Relu", net.conv("x", 3, 16, 3, 2))
    y = net("Relu", net.conv(net("Relu", net.conv(x, 16, 24)), 24, 24, 3, group=24))
    x = net("Add", net.conv(y, 24, 16), x)
    y = net("Relu", net.conv(net("Relu", net.conv(x, 16, 32)), 32, 32, 5, 2, group=32))
    gate = net("Relu", net.conv(net("Relu", net.conv(net("GlobalAveragePool", y), 32, 8)), 8, 32))
    return net.model((None, 3, None, None), net("Relu", net.conv(net("Mul", y, gate), 32, 16)))


def played(architecture, /, **fields):
    return replace(target_of(architecture), **fields)


def lowered(model, feeds, device=None, options=None):
    """The first plan's lowering, on an H100 by default. Nothing is compiled or run."""
    lower = cuda_lowering.lower

    def stop(plan, _):
        raise Lowered(lower(plan, device or played(90)))

    source = model.SerializeToString() if hasattr(model, "graph") else model
    with mock.patch.object(cuda_lowering, "lower", stop), pytest.raises(Lowered) as stopped:
        gpurt.InferenceSession(source, providers=[(CUDA, options or {})]).run(None, feeds)
    return stopped.value.args[0]


def launches(lowering, name):
    assert name in kernel_names()
    return [step for step in lowering.steps if isinstance(step, Launch) and step.kernel.name == name]


def constant(launch, name):
    return re.search(rf"constexpr \w+ {name} = (\w+);", launch.kernel.source)[1]


def gathering(lowering):
    """The places, among the implicit GEMMs, of those whose input does not have channels last."""
    forms = (constant(launch, "IM2COL") for launch in launches(lowering, "implicit_gemm"))
    return [index for index, form in enumerate(forms) if form != COPIED]
