"""What selects the kernel of an RNN, GRU or LSTM."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpurt import dims, dtypes
from gpurt.backends.cuda.variants import KernelProblem
from gpurt.dtypes import DType
from gpurt.prims import Node, Tensor
from gpurt.prims.pointwise import unwidened
from gpurt.prims.recurrent import RecurrenceInputs

_MOST_LISTED_ROWS = 1 << 14


def inputs_of(node: Node) -> RecurrenceInputs[Tensor]:
    """Returns a recurrence's operands. Constant half-precision weights are as narrow as they were stored."""
    x: RecurrenceInputs[Tensor] = RecurrenceInputs(*node.inputs)  # type: ignore[arg-type]
    return x._replace(weights=unwidened(x.weights, node.attributes["dtype"]))


@dataclass(frozen=True)
class RnnProblem(KernelProblem):
    """A recurrent layer's sizes. The batch is its upper bound, rounded up to a power of two."""

    dtype: DType  # of the recurrent weights
    gates: int
    hidden: int
    directions: int
    batch: int
    is_one_step: bool = False

    sizes = ("batch",)

    @classmethod
    def of(cls, node: Node) -> "RnnProblem":
        x = inputs_of(node)
        length, batch, directions, _ = x.projected.shape
        return cls(
            x.weights.dtype,
            node.attributes["cell"].gates,
            int(x.weights.shape[2]),
            int(directions),
            dims.next_power_of_two(dims.upper_bound(batch)),
            dims.same(length, 1),
        )

    @property
    def weight_count(self) -> int:
        """The recurrent weights of one direction."""
        return self.gates * self.hidden**2

    @property
    def sum_bytes(self) -> int:
        """The size of a number in the dtype of the arithmetic."""
        return dtypes.widened(self.dtype).itemsize

    def other_buckets(self) -> Iterator["RnnProblem"]:
        """Yields this problem at each power-of-two batch, unless it is for a single row."""
        if self.batch > 1:
            yield from (replace(self, batch=1 << bit) for bit in range(1, _MOST_LISTED_ROWS.bit_length()))
