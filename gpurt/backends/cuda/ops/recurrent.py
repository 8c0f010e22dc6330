"""Lowers causal convolution and linear attention, which carry a state from run to run, to one launch each."""

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import Argument, reads, writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.causal_conv import CAUSAL_CONV
from gpurt.prims.linear_attention import LINEAR_ATTENTION, LinearAttentionInputs

_THREADS = 256
_SHORTEST_STRETCH = 8  # positions of a convolution for one thread

_LANES = 8  # threads that share a column of the state
_WIDTH = 4  # rows of it that a thread holds side by side
_COLUMNS = _THREADS // _LANES
_MAX_KEY_SIZE = 512  # 64 registers a thread
_MAX_TILE = 16  # tokens
_TILE_FLOATS = 10 * 1024  # for its vectors; with the rest, within the 48 KB that need no opt-in


def _strided_input(view: StridedView) -> Argument:
    """Returns the view as a read-only `Strided` argument of common.cuh."""
    return reads(view), *view.strides


def _strided_output(view: StridedView) -> Argument:
    return writes(view), *view.strides


def _untransposed(node: Node, state: StridedView) -> StridedView:
    """Swaps a state's last two axes if the node stores it transposed."""
    *outer, rows, columns = range(len(state.shape))
    return state.permute([*outer, columns, rows]) if node.attributes["transposed"] else state


@lowers(CAUSAL_CONV)
def lower_causal_conv(builder: StepBuilder, node: Node) -> None:
    x, past = builder.view(node.operands[0]), _untransposed(node, builder.view(node.operands[-1]))
    weight, bias = (None if tensor is None else builder.dense(tensor) for tensor in node.inputs[1:3])
    y, present = map(builder.result, node.outputs)
    (batch, length, channels), held, taps = x.shape, past.shape[1], node.operands[1].shape[0]
    stretch = max(dims.upper_bound(held), _SHORTEST_STRETCH)
    kernel = CudaKernel.of("recurrent/causal_conv.cu", "causal_conv", T=x.dtype, THREADS=_THREADS)
    tasks = batch * channels * dims.ceil_div(dims.upper_bound(length), stretch)
    outputs = _strided_output(y), _strided_output(_untransposed(node, present))
    tensors = _strided_input(x), _strided_input(past), *outputs, reads(weight), reads(bias)
    settings = np.int64(node.attributes["dilation"]), np.int64(stretch), np.int32(node.attributes["silu"])
    builder.launch_grid_stride(
        kernel, tasks, _THREADS, *tensors, batch, length, channels, taps, held, *settings
    )


def _inputs(node: Node) -> LinearAttentionInputs[Tensor]:
    return LinearAttentionInputs(*node.inputs)  # type: ignore[arg-type]


def _queries_per_head(x: LinearAttentionInputs[Tensor]) -> int:
    return max(int(x.query.shape[2] // x.value.shape[2]), 1)


def _tokens_per_tile(x: LinearAttentionInputs[Tensor]) -> int:
    """Returns how many tokens fit in shared memory, with a key, the queries and a decay for each."""
    padded_size = dims.round_up(int(x.key.shape[3]), _WIDTH * _LANES)
    return min(_TILE_FLOATS // ((_queries_per_head(x) + 2) * padded_size), _MAX_TILE)


def _declines_linear_attention(node: Node, target: CudaTarget) -> str | None:
    x = _inputs(node)
    if int(x.key.shape[3]) > _MAX_KEY_SIZE:
        return f"its keys have {x.key.shape[3]} channels, and the fused kernel takes up to {_MAX_KEY_SIZE}"
    return None if _tokens_per_tile(x) else "one token's queries do not fit in shared memory"


@lowers(LINEAR_ATTENTION, declines=_declines_linear_attention)
def lower_linear_attention(builder: StepBuilder, node: Node) -> None:
    x = _inputs(node)
    (_, length, heads, value_size), sequences = x.value.shape, x.state.shape[0]
    output, present, snapshots = map(builder.result, node.outputs)

    def tokens(tensor: Tensor | None) -> Argument:
        strides = () if tensor is None else builder.view(tensor).strides
        return None if tensor is None else reads(builder.view(tensor)), *strides, *[0] * (4 - len(strides))

    kernel = CudaKernel.of(
        "recurrent/linear_attention.cu",
        "linear_attention",
        Key=x.key.dtype,
        Val=x.value.dtype,
        State=x.state.dtype,
        KEY_SIZE=int(x.key.shape[3]),
        QUERIES=_queries_per_head(x),
        DECAYS=0 if x.decay is None else int(x.decay.shape[3]),
        DELTA_RULE=x.rate is not None,
        TILE=_tokens_per_tile(x),
        LANES=_LANES,
        WIDTH=_WIDTH,
        COLUMNS=_COLUMNS,
    )
    builder.launch(
        kernel,
        builder.grid_for(sequences * heads * dims.ceil_div(dims.upper_bound(value_size), _COLUMNS), 1),
        _THREADS,
        *map(tokens, (x.query, x.key, x.value, x.decay, x.rate)),
        _strided_input(_untransposed(node, builder.view(x.state))),
        *(_strided_output(_untransposed(node, each)) for each in (present, snapshots)),
        writes(output),
        None if x.starts is None else reads(builder.dense(x.starts)),
        *(sequences, length, node.attributes["snapshots"]),
        *(heads, x.query.shape[2], x.key.shape[2], value_size),
        np.float32(node.attributes["scale"]),
    )
