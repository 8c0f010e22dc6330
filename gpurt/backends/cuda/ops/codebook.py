"""Dequantizes 4-bit codebook weights into the arena, so that only one layer is expanded at a time."""

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.prims import Node
from gpurt.prims.codebook import CODEBOOK_SIZE, DEQUANTIZE_CODEBOOK

_THREADS = 256
_CODES_PER_THREAD = 8  # it divides every block size


@lowers(DEQUANTIZE_CODEBOOK)
def lower_dequantize_codebook(builder: StepBuilder, node: Node) -> None:
    operands, result = [builder.dense(each) for each in node.operands], builder.result(node.outputs[0])
    constants = {
        "LEVELS": CODEBOOK_SIZE,
        "CODES": _CODES_PER_THREAD,
        "BLOCK_SIZE": node.attributes["block_size"],
    }
    kernel = CudaKernel.of("elementwise/codebook.cu", "dequantize_codebook", T=result.dtype, **constants)
    grid = builder.grid_for(result.size, _THREADS * _CODES_PER_THREAD)
    builder.launch(kernel, grid, _THREADS, *map(reads, operands), writes(result), result.size)
