"""Linear attention, over a recurrent state of fixed size. `definition.py` specifies it."""

from gpurt.dims import Dim
from gpurt.prims.linear_attention.decomposition import decompose_linear_attention
from gpurt.prims.linear_attention.definition import LinearAttentionInputs
from gpurt.prims.linear_attention.reference import linear_attention_reference
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor

__all__ = ["LINEAR_ATTENTION", "LinearAttentionInputs", "linear_attention"]

LINEAR_ATTENTION = Primitive(
    "linear_attention",
    linear_attention_reference,
    decomposition=decompose_linear_attention,
    updates={1: LinearAttentionInputs._fields.index("state")},
)


def linear_attention(
    x: LinearAttentionInputs[Tensor], *, scale: float, transposed: bool = False, snapshots: Dim = 0
) -> tuple[Tensor, ...]:
    """Traces linear attention. Returns the output, the final state and the snapshots of the state."""
    batch, length, heads, value_size = x.value.shape
    results = [
        (x.value.dtype, (batch, length, max(x.query.shape[2], heads), value_size)),
        (x.state.dtype, x.state.shape),
        (x.state.dtype, (batch, snapshots, *x.state.shape[1:])),
    ]
    return record(LINEAR_ATTENTION, x, results, scale=scale, transposed=transposed, snapshots=snapshots)
