"""Dequantizes float8 and float4 weights into the arena, so that only one layer is expanded at a time."""

from gpurt import dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.prims import Node
from gpurt.prims.minifloats import DEQUANTIZE_MINIFLOATS

_THREADS = 256
_VALUES_PER_THREAD = 8


@lowers(DEQUANTIZE_MINIFLOATS)
def lower_dequantize_minifloats(builder: StepBuilder, node: Node) -> None:
    operands, result = [builder.dense(each) for each in node.operands], builder.result(node.outputs[0])
    stored, (rows, k) = node.attributes["stored"], result.shape
    kernel = CudaKernel.of(
        "elementwise/minifloats.cu",
        "dequantize_minifloats",
        T=result.dtype,
        Stored=stored,
        Scale=operands[1].dtype,
        BITS=dtypes.bit_width(stored),
        BLOCK_SIZE=node.attributes["block_size"],
        VALUES=_VALUES_PER_THREAD,
    )
    tasks = rows * ((k + _VALUES_PER_THREAD - 1) // _VALUES_PER_THREAD)
    builder.launch_grid_stride(kernel, tasks, _THREADS, *map(reads, operands), writes(result), rows, k)
