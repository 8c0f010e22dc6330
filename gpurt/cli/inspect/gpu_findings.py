"""Finds the costs that nearly every model has on a GPU, and reports those that are large at these sizes."""

import shlex
from collections.abc import Iterator

from gpurt.cli.inspect.estimates import (
    HOST_BYTES_PER_SECOND,
    STEP_SECONDS,
    RunEstimate,
    total_seconds,
)
from gpurt.cli.inspect.findings import Finding, cache_names, node_name, op_type_of
from gpurt.cli.layout import commonest, counted, format_quantity, format_seconds, shorten
from gpurt.cli.sessions import has_cuda_flag
from gpurt.roofline import StepFamily

_LEAST_SHARE = 0.05  # of the steps' time
_INT4_BITS = 4.5  # with a float16 scale for each block of 32
_EXPANDING_OPERATORS = ("MatMulBnb4", "MatMulBlockQuantizedFp8Weight", "MatMulBlockQuantizedFp4Weight")


def gpu_findings(run: RunEstimate) -> list[Finding]:
    checks = (
        _host_transfers, _float32_arithmetic, _weight_reads, _expanded_weights, _layout_copies, _small_kernels
    )  # fmt: skip
    return [finding for check in checks for finding in check(run) if _is_large(finding.seconds, run)]


def _is_large(seconds: float, run: RunEstimate) -> bool:
    return seconds > max(_LEAST_SHARE * total_seconds(run.steps), STEP_SECONDS)


def _host_transfers(run: RunEstimate) -> Iterator[Finding]:
    caches = {name for names in cache_names(run) for name in names}
    sizes = {
        name: n for name, n in (*run.input_bytes.items(), *run.output_bytes.items()) if name not in caches
    }
    if nbytes := min(sum(sizes.values()), run.transfer_bytes):
        largest = max(sizes, key=sizes.__getitem__)
        problem = (
            f"run() copies {format_quantity(nbytes, 'B')} between the host and the GPU. The largest is "
            f"{shorten(largest, 40)}, with {format_quantity(sizes[largest], 'B')}."
        )
        advice = "Keep them on the GPU with IO binding" + (
            ", and ask only for the outputs that you use." if len(run.output_bytes) > 1 else "."
        )
        yield Finding("host_transfer", nbytes / HOST_BYTES_PER_SECOND, problem, advice)


def _float32_arithmetic(run: RunEstimate) -> Iterator[Finding]:
    """Estimates what the precision options would save on the steps that they apply to."""
    steps = [step for step in run.gpu_steps if step.cost.arithmetic in ("float32", "tf32")]
    if not steps or run.gpu is None or has_cuda_flag(run.session, "use_float16"):
        return
    by_float16 = by_tf32 = 0.0
    for cost in (step.cost for step in steps):
        now = run.gpu.least_seconds(cost)
        by_tf32 += now - run.gpu.least_seconds(cost._replace(arithmetic="tf32"))
        if cost.weight_bytes or cost.family == StepFamily.ATTENTION:
            by_float16 += now - run.gpu.least_seconds(
                cost._replace(arithmetic="float16", bytes=cost.bytes // 2)
            )
    advice = "Pass `--option use_float16=1`"
    if _is_large(by_tf32, run):
        advice += f", or `use_tf32=1`, which keeps the range and saves {format_seconds(by_tf32)}"
    if run.is_compiled:
        advice = (
            "A compiled model keeps its precision: compile its source with the provider option use_float16=1"
        )
    kinds = commonest(step.cost.family for step in steps)
    problem = f"{counted(len(steps), 'step')} in float32 ({kinds})."
    yield Finding("float32", max(by_float16, by_tf32), problem, f"{advice}. `gpurt check` shows the error.")


def _weight_reads(run: RunEstimate) -> Iterator[Finding]:
    """Finds GEMVs whose time goes on reading unquantized weights."""
    steps = [step for step in run.gpu_steps if step.cost.family == StepFamily.GEMV]
    bits = {"float32": 32, "float16": 16, "bfloat16": 16}.get(run.weights[0][0] if run.weights else "")
    if not steps or run.gpu is None or bits is None or any(x.op_type == "MatMulNBits" for x in run.nodes):
        return
    nbytes = sum(step.cost.weight_bytes for step in steps)
    problem = f"GEMVs read {format_quantity(nbytes, 'B')} of {run.weights[0][0]} weights for only a few rows."
    advice = "Batch more requests, or quantize the weights to 4-bit MatMulNBits (docs/guides/quantize.md)."
    yield Finding(
        "weight_reads", nbytes * (1 - _INT4_BITS / bits) / run.gpu.bytes_per_second, problem, advice
    )


def _expanded_weights(run: RunEstimate) -> Iterator[Finding]:
    expanding = (step for step in run.gpu_steps if op_type_of(step) in _EXPANDING_OPERATORS)
    if steps := [step for step in expanding if step.name.startswith("dequantize")]:
        problem = f"Each run expands the weights of {commonest(map(op_type_of, steps))}, to multiply them."
        advice = "Quantize to MatMulNBits instead, whose weights stay packed (docs/guides/quantize.md)."
        yield Finding("expanded_weights", total_seconds(steps), problem, advice)


def _layout_copies(run: RunEstimate) -> Iterator[Finding]:
    if steps := [step for step in run.gpu_steps if step.cost.family == StepFamily.COPY]:
        largest = max(steps, key=lambda step: step.cost.bytes)
        problem = (
            f"{counted(len(steps), 'layout copy', 'layout copies')}, moving "
            f"{format_quantity(sum(step.cost.bytes for step in steps), 'B')}. The largest is step "
            f"{largest.number}, for {node_name(largest.origins[0])}."
        )
        advice = (
            "A Transpose, Slice or Expand is free until a Reshape, a GEMM or an output needs it dense. "
            "Export with fewer changes of axis order there."
        )
        yield Finding("layout_copy", total_seconds(steps), problem, advice)


def _small_kernels(run: RunEstimate) -> Iterator[Finding]:
    kernels = [step for step in run.gpu_steps if step.cost.family != StepFamily.GRAPH_BREAK]
    starts = len(kernels) * STEP_SECONDS
    if len(kernels) < 2 or starts < total_seconds(kernels) / 2:
        return
    leading = (each.shape[0] for each in run.session.get_inputs() if each.shape)
    advice = "Export with a dynamic batch axis, and run several requests at once."
    sizes = run.named_sizes
    if named := [name for name in dict.fromkeys(leading) if name in sizes]:
        batch, *others = named  # an exporter may give each input's batch axis its own name
        dims = [f"{batch}={','.join(str(max(sizes[batch], 1) * factor) for factor in (1, 8, 32))}"]
        dims += (f"{name}={batch}" for name in others if sizes[name] == sizes[batch])
        flags = " ".join(f"--dim {shlex.quote(each)}" for each in dims)
        advice = f"Run larger batches. `gpurt bench {flags}` shows the gain."
    problem = f"These sizes do not fill the GPU: most of its time goes on starting {len(kernels):,} kernels."
    yield Finding("small_kernels", starts, problem, advice)
