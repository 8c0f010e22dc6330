"""Seeded layers of the form `epilogue(norm(x) @ weights)`, as models and in float64."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
from onnx import helper

from tests.support import MICROSOFT, make_model

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
EPSILON = 1e-5


def assert_close(actual, expected, dtype):
    """Within a few roundings of the largest result. float32 is allowed more, for its long sums."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    share = {F64: 1e-13, F32: 4e-6, F16: 2e-3, BF16: 1.6e-2}[np.dtype(dtype)]
    largest = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.astype(F64), expected, rtol=0, atol=share * largest, equal_nan=False)


def pack(values, bits):
    """Along the last axis, lowest bits first, padded to a whole byte."""
    planes = values[..., None] >> np.arange(bits) & 1
    return np.packbits(planes.reshape(*values.shape[:-1], -1).astype(np.uint8), axis=-1, bitorder="little")


@dataclass
class Quantized:
    """The inputs of MatMulNBits after A, and the [columns, k] weights that they stand for."""

    inputs: list[np.ndarray]
    weights: np.ndarray

    @classmethod
    def random(cls, random, dtype, k, columns, bits=4, block_size=32, zeros=None):
        blocks = -(-k // block_size)
        values = random.integers(0, 2**bits, (columns, blocks, block_size), np.uint8)
        signs = random.choice([-1, 1], (columns, blocks))
        scales = (signs * random.uniform(1, 4, (columns, blocks)) / 2**bits / k**0.5).astype(dtype)
        inputs, points = [pack(values, bits), scales], np.full((columns, blocks), 2 ** (bits - 1))
        if zeros == "packed":
            points = random.integers(0, 2**bits, (columns, blocks))
            inputs.append(pack(points, bits))
        elif zeros == "float":
            points = random.uniform(0, 2**bits, (columns, blocks)).astype(dtype)
            inputs.append(points)
        weights = (values - points.astype(F64)[..., None]) * scales.astype(F64)[..., None]
        return cls(inputs, weights.reshape(columns, -1)[:, :k])


@dataclass(frozen=True)
class Layer:
    dtype: np.dtype
    k: int
    columns: int
    bits: int | None = None  # None for dense weights
    block_size: int = 32
    zeros: str | None = None  # "packed" or "float"
    norm: str | None = None  # "rms", "layer", or "skip" for an RMS norm of `x + x`
    gated: bool = False
    bias: bool = False
    residual: bool = False

    def __str__(self):
        form = f"int{self.bits}x{self.block_size}" if self.bits else None
        flags = [name for name in ("gated", "bias", "residual") if getattr(self, name)]
        parts = [self.dtype.name, f"{self.k}x{self.columns}", form, self.zeros, self.norm, *flags]
        return "-".join(filter(None, parts))

    @cached_property
    def _parameters(self):
        """The model's constants, and each matmul's [columns, k] weights in float64."""
        random, constants, weights = np.random.default_rng(self.k + self.columns), {}, {}
        for name in ("up", "gate")[: 1 + self.gated]:
            if self.bits:
                form = (self.bits, self.block_size, self.zeros)
                quantized = Quantized.random(random, self.dtype, self.k, self.columns, *form)
                constants |= {f"{name}.{index}": array for index, array in enumerate(quantized.inputs)}
                weights[name] = quantized.weights
            else:
                matrix = random.normal(0, self.k**-0.5, (self.k, self.columns)).astype(self.dtype)
                constants[f"{name}.0"], weights[name] = matrix, matrix.astype(F64).T
        for name, length, is_used in [
            ("gamma", self.k, self.norm),
            ("beta", self.k, self.norm == "layer"),
            ("bias", self.columns, self.bias),
        ]:
            if is_used:
                constants[name] = random.normal(size=length).astype(self.dtype)
        return constants, weights

    @property
    def weight_bytes(self):
        return sum(array.nbytes for array in self._parameters[0].values())

    def model(self):
        constants, nodes = self._parameters[0], []

        def add(op_type, *inputs, **attributes):
            nodes.append(helper.make_node(op_type, inputs, [f"v{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def matmul(x, name):
            inputs = [key for key in constants if key.startswith(f"{name}.")]
            if not self.bits:
                return add("MatMul", x, *inputs)
            sizes = {"K": self.k, "N": self.columns, "bits": self.bits, "block_size": self.block_size}
            return add("MatMulNBits", x, *inputs, domain=MICROSOFT, **sizes)

        x = "x"
        if self.norm == "rms":
            x = add("SimplifiedLayerNormalization", x, "gamma", epsilon=EPSILON)
        elif self.norm == "layer":
            x = add("LayerNormalization", x, "gamma", "beta", epsilon=EPSILON)
        elif self.norm == "skip":
            x = add("SkipSimplifiedLayerNormalization", x, x, "gamma", domain=MICROSOFT, epsilon=EPSILON)
        y = matmul(x, "up")
        if self.bias:
            y = add("Add", y, "bias")
        if self.gated:
            gate = matmul(x, "gate")
            y = add("Mul", add("Mul", gate, add("Sigmoid", gate)), y)
        if self.residual:
            y = add("Add", y, "residual")
        return make_model(nodes, self.feeds(1), [y], constants)

    def feeds(self, rows, seed=0):
        random = np.random.default_rng([rows, seed])
        feeds = {"x": random.normal(0.5, 2, (1, rows, self.k)).astype(self.dtype)}
        if self.residual:
            feeds["residual"] = random.normal(size=(1, rows, self.columns)).astype(self.dtype)
        return feeds

    def expected(self, feeds):
        constants, weights = self._parameters
        values = {name: array.astype(F64) for name, array in (constants | feeds).items() if "." not in name}
        x = values["x"] * (2 if self.norm == "skip" else 1)
        if self.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        if self.norm:
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * values["gamma"] + values.get(
                "beta", 0
            )
        y = x @ weights["up"].T + values.get("bias", 0)
        if self.gated:
            gate = x @ weights["gate"].T
            y = y * gate * (1 + np.tanh(gate / 2)) / 2
        return y + values.get("residual", 0)

    def check(self, session, rows, seed=0):
        feeds = self.feeds(rows, seed)
        assert_close(session.run(None, feeds)[0], self.expected(feeds), self.dtype)
