"""A small GEMM to tune, and variants with planted faults."""

import gpurt
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops import gemm
from gpurt.backends.cuda.steps import writes
from gpurt.backends.cuda.variants import KernelVariant
from tests.gemm.layers import F16, Layer
from tests.support import CUDA

LAYER, ROWS = Layer(F16, 64, 24, bias=True), 3
ESTIMATE, LIBRARY = "gemv(split_k=1)", "cublaslt(algorithm=1)"


def open_session(model=None, options=None, **provider_options):
    source = (model or LAYER.model()).SerializeToString()
    return gpurt.InferenceSession(source, options, providers=[(CUDA, provider_options)])


def tuned_choice(session=None, rows=ROWS, **provider_options):
    """After a run whose result agrees with float64."""
    session = session or open_session(**provider_options)
    LAYER.check(session, rows)
    (choice,) = session.explain().plans[0].choices
    return choice


class Planted(KernelVariant):
    """cuBLASLt, and then one thread that runs `statements` on the `count` results at `y`."""

    name = "planted"

    def __init__(self, statements="", header="", shared_bytes=0, call=None):
        self.statements, self.header, self.shared_bytes, self.call = statements, header, shared_bytes, call

    def emit(self, problem, config, builder, node):
        candidates = gemm.FAMILY.candidates(problem, builder.target)
        gemm.FAMILY.general(candidates).emit(problem, node, builder)
        source = f"""#include "common.cuh"\n{self.header}
            extern "C" __global__ void planted(Ptr<f16> y_at, Size count, Check timeout) {{
              await_previous_kernel();
              f16* y = y_at;
              {self.statements}
            }}"""
        result = builder.view(node.outputs[0])
        arguments = writes(result), result.size, builder.check("it timed out")
        builder.launch(CudaKernel("planted", source), 1, 1, *arguments, shared_bytes=self.shared_bytes)
        if self.call:
            builder.call("planted", self.call)
