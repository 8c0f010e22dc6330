"""The LSTM workload."""

from dataclasses import dataclass
from functools import cached_property

from bench.gpu.workloads.networks import OUTPUT, NetworkWorkload, SeededGraphBuilder
from gpurt.llm.writer.precision import Array


@dataclass(frozen=True, kw_only=True)
class LstmWorkload(NetworkWorkload):
    """Two-way LSTM layers, batch first, as PyTorch exports them. The input is as wide as the output."""

    hidden: int
    layers: int = 2

    @cached_property
    def device_inputs(self) -> dict[str, Array]:
        return {"frames": self._normal(0, *self.output_shape)}

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.tokens, 2 * self.hidden

    @property
    def layer_count(self) -> int:
        return self.layers

    @property
    def _model_key(self) -> object:
        return "lstm", self.hidden, self.layers, self.precision

    def _build(self, op: SeededGraphBuilder) -> None:
        hidden, shape = self.hidden, ("batch", "time", 2 * self.hidden)
        x = op("Transpose", op.file.input("frames", self.dtype, shape), perm=[1, 0, 2])
        op.file.output(OUTPUT, self.dtype, shape)
        shapes = {"w": (2, 4 * hidden, 2 * hidden), "r": (2, 4 * hidden, hidden), "b": (2, 8 * hidden)}
        for layer in range(self.layers):
            weights = (op.normal(f"{layer}.{name}", each, hidden**-0.5) for name, each in shapes.items())
            y = op("LSTM", x, *weights, hidden_size=hidden, direction="bidirectional")
            x = op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), op.integers(0, 0, 2 * hidden))
        op("Transpose", x, perm=[1, 0, 2], outputs=(OUTPUT,))
