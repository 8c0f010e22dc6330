"""Finds flaws in how a model was exported. Each is reported at any sizes, since its cost grows with them."""

import re
from collections.abc import Iterator, Sequence

from gpurt.cli.inspect.estimates import (
    HOST_BYTES_PER_SECOND,
    HOST_WAIT_SECONDS,
    TYPICAL_CPU,
    EstimatedStep,
    RunEstimate,
    total_seconds,
)
from gpurt.cli.inspect.findings import MATMULS, Finding, cache_names, node_name, op_type_of
from gpurt.cli.layout import commonest, counted, format_quantity, shorten
from gpurt.cli.terminal import CPU, CUDA
from gpurt.roofline import StepFamily

_UNFUSED_ATTENTION = re.compile(
    r"(.*): (?:it is not fused as attention|(\w*attention) runs as its decomposition), because (.*)",
    re.DOTALL,
)
_DEQUANTIZED = ": its operands are dequantized to float32, because "

_SPLIT_OFF = "Move that work to one end of the model, or cut it off with onnx.utils.extract_model."
_FIXED_SIZE = (
    "The size of its result depends on data. Keep a fixed size with Where and a mask, or with TopK, or do it "
    "after the model."
)
_GRAPH_BREAK_ADVICE = {
    **dict.fromkeys(("NonZero", "Compress", "Unique", "NonMaxSuppression"), _FIXED_SIZE),
    "If": "Its condition depends on data. Pass it in, or compute both branches and pick with Where.",
    **dict.fromkeys(
        ("Loop", "Scan", "SequenceMap"),
        "The host launches each iteration, and waits for it if the condition depends on data. Unroll a short "
        "loop when exporting, or batch its iterations into tensor operators.",
    ),
    **dict.fromkeys(
        ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch", "RNN", "GRU", "LSTM"),
        "The host drives its steps. Batch several sequences, so that they share each step.",
    ),
}
_SEQUENCE_ADVICE = "Export with Split, Concat and Gather on tensors instead of sequence operators."
_SIZE_ADVICE = "It needs a size that is computed from data. Compute it from Shape, or pass it in as an input."


def graph_findings(run: RunEstimate) -> list[Finding]:
    checks = (
        _cpu_fallbacks, _graph_breaks, _unfused_attention, _copied_caches, _not_precompiled,
        _dequantized_layers,
    )  # fmt: skip
    return [finding for check in checks for finding in check(run)]


def _cpu_fallbacks(run: RunEstimate) -> Iterator[Finding]:
    nodes = [node for node in run.nodes if node.provider == CPU]
    if not nodes or run.gpu is None:
        return
    reasons = [node.declined.get(CUDA, "it has no kernel for CUDA") for node in nodes]
    switches = len(run.groups) - 1
    copied = (
        min(each.boundary_bytes for each in run.memory.values()) if switches and len(run.memory) > 1 else 0
    )
    seconds = total_seconds(step for step in run.steps if step.provider == CPU)
    problem = (
        f"{counted(len(nodes), 'node')} on the CPU ({commonest(node.op_type for node in nodes)})"
        + f", with {counted(switches, 'switch', 'switches')} of device" * bool(switches)
        + f" and up to {format_quantity(copied, 'B')} copied" * bool(copied)
        + f". For the first, {shorten(reasons[0], 60)}."
    )
    if not any(group.ep_name == CUDA for group in run.groups):
        advice = "The GPU has nothing to do, so pass `--provider cpu` and spare its start."
    elif "stays on the host" not in reasons[0] and "only on the host" not in reasons[0]:
        advice = "Give it a CUDA kernel (docs/guides/write-an-operator.md), or export standard operators."
    elif switches == 1:
        advice = "Cut that work off with onnx.utils.extract_model, and run it in other threads than the rest."
    else:
        advice = _SPLIT_OFF
    yield Finding(
        "cpu_fallback",
        seconds + switches * HOST_WAIT_SECONDS + copied / HOST_BYTES_PER_SECOND,
        problem,
        advice,
    )


def _graph_breaks(run: RunEstimate) -> Iterator[Finding]:
    """Yields a finding for each cure."""
    by_advice: dict[str, list[EstimatedStep]] = {}
    for step in run.gpu_steps:
        if step.cost.family == StepFamily.GRAPH_BREAK:
            fallback = _SEQUENCE_ADVICE if "Sequence" in op_type_of(step) else _SIZE_ADVICE
            by_advice.setdefault(_GRAPH_BREAK_ADVICE.get(op_type_of(step), fallback), []).append(step)
    for advice, steps in by_advice.items():
        problem = (
            f"{counted(len(steps), 'graph break')} ({commonest(map(op_type_of, steps))}), where the "
            f"host takes over. The first is at {node_name(steps[0].origins[0])}."
        )
        yield Finding("graph_break", total_seconds(steps), problem, advice)


def _unfused_attention(run: RunEstimate) -> Iterator[Finding]:
    matches = [match for note in run.notes if (match := _UNFUSED_ATTENTION.fullmatch(note))]
    if not matches:
        return
    origins, reason = {match[1] for match in matches}, matches[0][3]
    inner = {step.number: step for step in _between_attention_matmuls(run.steps, origins)}
    # The matmuls also write and read the scores, as the largest step between them does.
    seconds = total_seconds(inner.values()) + len(origins) * max(
        (x.seconds for x in inner.values()), default=0
    )
    if "reads its scores" in reason and len(run.session.get_outputs()) > 1:
        advice = "If they are outputs, ask run() only for the others, or export without output_attentions."
    elif "reads its scores" in reason:
        advice = "Fused attention never stores them. Remove that reader, if the model can do without it."
    elif "heads" in reason or "float64" in reason:
        advice = "Use heads of up to 256 channels, not in float64, and with a KV cache a multiple of 8."
    else:
        advice = (
            "Export it as the Attention operator of opset 23, or with only a scale and masks before Softmax."
        )
    problem = (
        f"Attention is not fused in {counted(len(origins), 'place')}, such as {node_name(matches[0][1])}, "
        f"because {reason}."
    )
    yield Finding("unfused_attention", seconds, problem, advice)


def _between_attention_matmuls(steps: Sequence[EstimatedStep], origins: set[str]) -> Iterator[EstimatedStep]:
    """Yields the steps between each matmul of these nodes and the one before its softmax."""
    pending: list[EstimatedStep] = []
    for step in steps:
        if step.cost.family not in MATMULS:
            pending.append(step)
        elif not origins.isdisjoint(step.origins):
            yield from pending
            pending = []
        elif all(each.cost.family != StepFamily.SOFTMAX for each in pending):
            pending = []


def _copied_caches(run: RunEstimate) -> Iterator[Finding]:
    inputs, outputs = cache_names(run)
    if not inputs or not run.output_bytes:
        return
    nbytes = sum(run.input_bytes.get(x, 0) for x in inputs) + sum(run.output_bytes[x] for x in outputs)
    where = " to the GPU and back" if run.gpu_steps else ""
    problem = (
        f"Each run copies {counted(len(inputs), 'KV cache tensor')}{where}: {format_quantity(nbytes, 'B')} "
        "at these sizes, and more with every token."
    )
    if any(node.op_type in ("GroupQueryAttention", "PagedAttention") for node in run.nodes):
        advice = "With IO binding, give each past and its present one buffer, to append in place."
    else:
        advice = "Keep them on the GPU with IO binding. " * bool(run.gpu_steps) + (
            "To append in place, export with GroupQueryAttention, as onnxruntime-genai's model builder does."
        )
    rate = HOST_BYTES_PER_SECOND if run.gpu_steps else TYPICAL_CPU.bytes_per_second
    yield Finding("copied_cache", nbytes / rate, problem, advice)


def _not_precompiled(run: RunEstimate) -> Iterator[Finding]:
    if notes := [note for note in run.notes if note.kind.name == "NOT_PRECOMPILED"]:
        origins = {note.rpartition(": ")[0] for note in notes}
        seconds = total_seconds(step for step in run.gpu_steps if step.origins[0] in origins)
        problem = f"The compiled model lacks the fastest kernels for {counted(len(origins), 'node')}."
        advice = "Run the source model, or fix its sizes and compile it again."
        yield Finding("not_precompiled", seconds / 2, problem, advice)


def _dequantized_layers(run: RunEstimate) -> Iterator[Finding]:
    if notes := [note.partition(_DEQUANTIZED) for note in run.notes if _DEQUANTIZED in note]:
        origins = {origin for origin, _, _ in notes}
        seconds = total_seconds(step for step in run.steps if not origins.isdisjoint(step.origins))
        problem = (
            f"{counted(len(origins), 'quantized layer')} in float32, such as {node_name(notes[0][0])}, "
            f"because {notes[0][2]}."
        )
        advice = (
            "Quantize with one scale for each activation, and one for each output channel of the weights."
        )
        yield Finding("dequantized", seconds / 2, problem, advice)
