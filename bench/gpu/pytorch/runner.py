"""Replays a workload in PyTorch as one CUDA graph, with the fastest attention backend that takes it."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu.harness import Figures
from bench.gpu.pytorch.layers import TensorLoader
from bench.gpu.pytorch.networks import BertProgram, ResNetProgram, lstm_program
from bench.gpu.pytorch.programs import DecoderProgram, Program, attention_program, gemm_program
from bench.gpu.reference import mapped_weights
from bench.gpu.timing import wall_time
from bench.gpu.workloads import (
    AttentionWorkload,
    BertWorkload,
    DecoderWorkload,
    GemmWorkload,
    LstmWorkload,
    ResNetWorkload,
    Workload,
)
from gpurt.llm.writer.precision import FLOAT_TYPES, Array

_PROGRAMS: dict[type, Callable[..., Program]] = {
    AttentionWorkload: attention_program,
    ResNetWorkload: ResNetProgram,
    DecoderWorkload: DecoderProgram,
    BertWorkload: BertProgram,
    GemmWorkload: gemm_program,
    LstmWorkload: lstm_program,
}


class Captured(NamedTuple):
    replay: Callable[[], None]
    """Waits for the work too."""
    outputs: list[Tensor]


def capture(program: Program) -> Captured:
    """Captures a CUDA graph, after warm-up runs that compile and tune on the same stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            program()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        outputs = program()

    def replay() -> None:
        graph.replay()
        torch.cuda.current_stream().synchronize()

    return Captured(replay, outputs)


class GraphRunner:
    follows_default_stream = True
    _backends: tuple[SDPBackend, ...] = (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    )

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        # PyTorch's int4 GEMM takes bfloat16 alone.
        self.dtype = FLOAT_TYPES["bfloat16" if workload.precision == "int4" else workload.precision]
        self.notes: Figures = {}
        self._workload = workload
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = workload.tf32
        load = TensorLoader(mapped_weights(workload.path), getattr(torch, self.dtype.name), device)
        self._program = _PROGRAMS[type(workload)](workload, load)  # it owns the tensors that the graph uses
        self._backend = SDPBackend.MATH
        attends = not isinstance(workload, GemmWorkload | LstmWorkload | ResNetWorkload)
        self._captured = self._capture_fastest() if attends else capture(self._program)
        self._on_host = None
        if workload.returns_to_host:
            logits = self._captured.outputs[0]
            self._on_host = torch.empty(logits.shape, dtype=logits.dtype, pin_memory=logits.is_cuda)

    def step(self) -> None:
        self._captured.replay()
        if self._on_host is not None:
            self._on_host.copy_(self._captured.outputs[0])

    def first_step_results(self) -> list[Array]:
        workload = self._workload
        checked = [self._captured.outputs[workload.outputs.index(name)] for name in workload.checked_outputs]
        for tensor in checked:
            tensor.fill_(torch.nan)
        self.step()
        return [tensor.float().cpu().numpy().reshape(workload.output_shape) for tensor in checked]

    def _capture_fastest(self) -> Captured:
        candidates, refusals = {}, []
        for backend in self._backends:
            try:
                with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                    candidates[backend] = capture(self._program)
            except RuntimeError as refusal:  # not every backend takes every shape
                refusals.append(f"{backend.name}: {refusal}")
        if not candidates:
            raise RuntimeError(f"no attention backend runs this: {refusals}")
        self._backend = min(candidates, key=lambda backend: wall_time(candidates[backend].replay).seconds)
        self.notes["attention"] = self._backend.name.removesuffix("_ATTENTION").lower()
        return candidates[self._backend]


class CudnnRunner(GraphRunner):
    """Runs with cuDNN's attention, whether or not it is the fastest."""

    _backends = (SDPBackend.CUDNN_ATTENTION,)


class CompiledRunner(GraphRunner):
    """Captures the program after `torch.compile`."""

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        super().__init__(workload, device)
        assert isinstance(self._program, DecoderProgram | BertProgram | ResNetProgram)
        # Only with this tuning does Inductor write its own matrix-vector kernels, and fuse around them.
        options: dict[str, str | int | bool] = {
            "coordinate_descent_tuning": isinstance(workload, DecoderWorkload)
        }
        options["autotune_local_cache"] = False  # what it measured while precompiling was disturbed
        self._program.compile(
            functools.partial(torch.compile, fullgraph=True, dynamic=False, options=options)
        )
        with sdpa_kernel(self._backend):
            self._captured = capture(self._program)
