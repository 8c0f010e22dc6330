"""Lists the report's cases, the most important first, since the deadline cuts the list from the end."""

import itertools
import math
import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path

from bench.decoding import LAYOUTS
from bench.gpu.checks import check_attention, check_decoder, check_encoder
from bench.gpu.generation import measure_generation, measure_serving
from bench.gpu.harness import OURS, Case, Figures
from bench.gpu.measure import copy_bandwidth, measure, precompile, prepare
from bench.gpu.report import COPY
from bench.gpu.sizes import Sizes
from bench.gpu.targets import ONNXRUNTIME, ONNXRUNTIME_GRAPH, TARGETS, TORCH_COMPILE, TORCH_CUDNN, TORCH_GRAPH
from bench.gpu.workloads import (
    AttentionWorkload,
    BertWorkload,
    DecoderWorkload,
    GemmWorkload,
    LstmWorkload,
    ResNetWorkload,
    Workload,
)
from gpurt.llm.writer.precision import FLOAT_TYPES, PRECISIONS

REFERENCE, PRECOMPILING = "float64", "torch-compile-ahead"
_RUNNERS = {
    OURS: "bench.gpu.sessions:SessionRunner",
    TORCH_GRAPH: "bench.gpu.pytorch.runner:GraphRunner",
    TORCH_CUDNN: "bench.gpu.pytorch.runner:CudnnRunner",
    TORCH_COMPILE: "bench.gpu.pytorch.runner:CompiledRunner",
    ONNXRUNTIME: "bench.gpu.sessions:OnnxruntimeRunner",
    ONNXRUNTIME_GRAPH: "bench.gpu.sessions:OnnxruntimeGraphRunner",
}
_KERNEL_SECONDS, _MODEL_SECONDS = 60, 150
_MOST_LAYERS, _PREFILL_LAYERS = 128, 8
_FEW_ROWS = 8


def all_cases(sizes: Sizes, scratch: Path, peers: Container[str]) -> list[Case]:
    """Returns the cases in running order. `peers` holds the names of the installed distributions."""
    workloads = all_workloads(sizes, scratch)

    def timed(runtime: str, name: str, **options: str) -> Case:
        function = partial(measure, workloads[name], _RUNNERS[runtime], sizes.timed, **options)
        timeout = (
            _KERNEL_SECONDS
            if isinstance(workloads[name], AttentionWorkload | GemmWorkload)
            else _MODEL_SECONDS
        )
        return Case("-".join([name, *options.values()]), runtime, function, timeout)

    # The largest models come first, so that the rest is done while they are written.
    cases = [
        Case(name, REFERENCE, partial(prepare, workloads[name]), _MODEL_SECONDS, exclusive=False)
        for name in sorted(workloads, key=lambda name: "/llama" not in name)
    ]
    needed = {(target.case, runtime) for target in TARGETS for runtime in (OURS, *target.baselines)}
    needed |= {(target.baseline_case, OURS) for target in TARGETS if target.baseline_case}
    for name, workload in workloads.items():
        if "torch" in peers and (name, TORCH_COMPILE) in needed:
            compiling = partial(precompile, workload, _RUNNERS[TORCH_COMPILE])
            cases.insert(0, Case(name, PRECOMPILING, compiling, _MODEL_SECONDS, exclusive=False))
    cases += [Case(f"check/{name}", OURS, check, exclusive=False) for name, check in _checks(sizes, scratch)]
    cases.append(Case(COPY, OURS, partial(copy_bandwidth, sizes.run_bytes // 4, sizes.timed)))

    measured = [timed(OURS, name) for name in workloads]
    transposed = [name for name in workloads if name.startswith(("attention/", "decode/llama-int4"))]
    measured += [timed(OURS, name, layout="BNHS") for name in transposed]
    for name in (name for name in workloads if re.fullmatch(r"network/.*float16-x(1|32)", name)):
        function = partial(measure, workloads[name], "bench.gpu.sessions:NumpyRunner", sizes.timed)
        measured.append(Case(f"{name}-run", OURS, function, _MODEL_SECONDS))
    for name, arch in (("smollm2", sizes.smollm2), ("small-llama", sizes.small_llama)):
        function = partial(measure_generation, sizes, scratch, arch)
        measured.append(Case(f"generate/{name}-float16", OURS, function, _MODEL_SECONDS))
    serving = partial(measure_serving, sizes, scratch)
    measured.append(Case("generate/serve-llama-float16", OURS, serving, _MODEL_SECONDS))
    for runtime in _RUNNERS:
        if runtime != OURS and ("torch" if runtime.startswith("torch") else ONNXRUNTIME) in peers:
            measured += [timed(runtime, name) for name in workloads if _competes(runtime, workloads[name])]
    # What the targets need comes first, a runtime at a time, since each change starts a worker.
    return cases + sorted(measured, key=lambda case: (case.name, case.runtime) not in needed)


def all_workloads(sizes: Sizes, scratch: Path) -> dict[str, Workload]:
    families = (_attention, _decoders, _networks, _gemms)
    return {name: workload for family in families for name, workload in family(sizes, scratch)}


def _competes(runtime: str, workload: Workload) -> bool:
    """Whether the peer `runtime` is timed on this workload."""
    is_step = isinstance(workload, DecoderWorkload) and workload.tokens == 1
    return {
        # Its int4 GEMM is meant for few rows, and beating it on many would prove nothing.
        TORCH_GRAPH: workload.precision != "int4" or workload.tokens <= _FEW_ROWS,
        TORCH_CUDNN: isinstance(workload, AttentionWorkload) and workload.tokens > 1,
        TORCH_COMPILE: is_step or isinstance(workload, BertWorkload | ResNetWorkload),
        ONNXRUNTIME_GRAPH: is_step or isinstance(workload, BertWorkload | ResNetWorkload),
        ONNXRUNTIME: workload.precision != "bfloat16",  # its OrtValue has none
    }[runtime]


def _checks(sizes: Sizes, scratch: Path) -> Iterator[tuple[str, Callable[[], Figures]]]:
    for settings in itertools.product(PRECISIONS, ("growing", "shared"), LAYOUTS):
        yield f"decoder-{'-'.join(settings)}", partial(check_decoder, sizes, scratch, *settings)
    for precision, layout in itertools.product(FLOAT_TYPES, LAYOUTS):
        yield f"attention-{precision}-{layout}", partial(check_attention, sizes, precision, layout)
    for precision in ("float32", "float16"):
        yield f"encoder-{precision}", partial(check_encoder, sizes, scratch, precision)


def _attention(sizes: Sizes, scratch: Path) -> Iterator[tuple[str, AttentionWorkload]]:
    arch = sizes.llama
    attention = partial(AttentionWorkload, scratch=scratch, arch=arch)
    for context in sizes.decode_attention:
        cache_bytes = attention(context=context, layers=1).cost.nbytes
        layers = min(math.ceil(sizes.run_bytes / cache_bytes), _MOST_LAYERS)
        yield f"attention/decode-{context}", attention(context=context, layers=layers)
    for tokens in sizes.prefill_attention:
        yield f"attention/prefill-{tokens}", attention(context=tokens, tokens=tokens, layers=_PREFILL_LAYERS)


def _decoders(sizes: Sizes, scratch: Path) -> Iterator[tuple[str, DecoderWorkload]]:
    """Yields prefill and decode workloads. SmolLM2's steps are so short that host time shows."""
    for name, arch, precision, batches in [
        ("smollm2", sizes.smollm2, "float16", ()),
        ("small-llama", sizes.small_llama, "float16", ()),
        ("llama", sizes.llama, "int4", (16,)),
        ("llama", sizes.llama, "float16", (4, 16, 32)),
    ]:
        decoder = partial(DecoderWorkload, scratch=scratch, arch=arch, precision=precision)
        step = partial(decoder, past_length=sizes.context, step_count=sizes.decode_steps)
        yield f"prompt/{name}-{precision}", decoder(tokens=sizes.context)
        yield f"decode/{name}-{precision}", step()
        for batch in batches:
            yield f"decode/{name}-{precision}-x{batch}", step(batch=batch)


def _networks(sizes: Sizes, scratch: Path) -> Iterator[tuple[str, Workload]]:
    networks: dict[str, Callable[..., Workload]] = {
        "bert": partial(BertWorkload, arch=sizes.bert, tokens=sizes.bert_tokens),
        "resnet": partial(ResNetWorkload, arch=sizes.resnet),
    }
    for name, network in networks.items():
        for kind, batch in [("float16", 1), ("float16", 8), ("float16", 32), ("float32", 32), ("tf32", 32)]:
            precision = "float32" if kind == "tf32" else kind
            workload = network(scratch=scratch, precision=precision, tf32=kind == "tf32", batch=batch)
            yield f"network/{name}-{kind}-x{batch}", workload
    for hidden, (precision, batch) in itertools.product(sizes.lstm_hidden, [("float32", 1), ("float16", 64)]):
        lstm = LstmWorkload(
            scratch=scratch, precision=precision, batch=batch, hidden=hidden, tokens=sizes.lstm_steps
        )
        yield f"network/lstm{hidden}-{precision}-x{batch}", lstm


def _gemms(sizes: Sizes, scratch: Path) -> Iterator[tuple[str, GemmWorkload]]:
    gemms = partial(
        GemmWorkload,
        scratch=scratch,
        arch=sizes.llama,
        cold_bytes=sizes.cold_bytes,
        run_bytes=sizes.run_bytes,
    )
    for precision, projection, rows in [
        *itertools.product(("float16", "int4"), ("qkv", "output", "gate_up", "down", "head"), [1]),
        *itertools.product(("float16", "int4"), ("gate_up", "down"), (_FEW_ROWS, 16, sizes.context)),
        *itertools.product(("float32", "bfloat16"), ["down"], (1, sizes.context)),
    ]:
        workload = gemms(precision=precision, projection=projection, tokens=rows)
        yield f"gemm/{projection}-{precision}-{rows}", workload
