"""Lowers determinants, inverses and power-of-two FFTs: the host's side of `kernels/linalg/`."""

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.prims import Node
from gpurt.prims.determinant import DETERMINANT, INVERSE
from gpurt.prims.fourier import FOURIER

_ROWS_PER_WARP, _MAX_WARPS = 4, 32  # of a determinant or an inverse
_FFT_THREADS = 256


@lowers(DETERMINANT)
def lower_determinant(builder: StepBuilder, node: Node) -> None:
    _launch_elimination(
        builder, node, CudaKernel.of("linalg/determinant.cu", "determinant", MAX_WARPS=_MAX_WARPS)
    )


@lowers(INVERSE)
def lower_inverse(builder: StepBuilder, node: Node) -> None:
    _launch_elimination(builder, node, CudaKernel.of("linalg/inverse.cu", "inverse", MAX_WARPS=_MAX_WARPS))


def _launch_elimination(builder: StepBuilder, node: Node, kernel: CudaKernel) -> None:
    """Launches a thread block for each matrix, with a warp for every few rows."""
    matrices, result = builder.copied(builder.view(node.operands[0])), builder.result(node.outputs[0])
    count, size = dims.product(matrices.shape[:-2]), matrices.shape[-1]
    grid, warps = builder.grid_for(count, 1), min(dims.upper_bound(size) // _ROWS_PER_WARP + 1, _MAX_WARPS)
    builder.launch(kernel, grid, (WARP, warps), writes(matrices), writes(result), count, size)


def _declines_fft(node: Node, target: CudaTarget) -> str | None:
    if node.attributes["inverse"]:
        return "the kernel transforms only forward"
    length = node.operands[0].shape[-2]
    is_power_of_two = dims.same(length, dims.next_power_of_two(dims.upper_bound(length)))
    return None if is_power_of_two else "its length is not a fixed power of two"


@lowers(FOURIER, declines=_declines_fft)
def lower_fourier(builder: StepBuilder, node: Node) -> None:
    """Launches one Stockham pass for each factor of 4 or 2 in the length."""
    x, result = builder.dense(node.operands[0]), builder.result(node.outputs[0])
    rows, length = dims.product(x.shape[:-2]), int(x.shape[-2])
    done = 1
    while done < length:
        radix = min(length // done, 4)
        target = result if done * radix == length else builder.scratch(x.dtype, x.shape)
        kernel = CudaKernel.of("linalg/fft.cu", f"fourier_radix{radix}", T=x.dtype, THREADS=_FFT_THREADS)
        tasks = rows * (length // radix)
        builder.launch_grid_stride(kernel, tasks, _FFT_THREADS, reads(x), writes(target), rows, length, done)
        x, done = target, done * radix
