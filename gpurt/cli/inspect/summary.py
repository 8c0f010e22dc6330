"""Adds up a run's estimate into the `summary` of `gpurt inspect`'s report."""

from collections import Counter
from typing import Any

from gpurt.cli.inspect.estimates import HOST_READ, TYPICAL_CPU, EstimatedStep, RunEstimate, total_seconds
from gpurt.cli.inspect.gpu_findings import gpu_findings
from gpurt.cli.inspect.graph_findings import graph_findings
from gpurt.cli.terminal import CUDA
from gpurt.roofline import StepFamily


def summarize(run: RunEstimate, failure: str | None, has_given_sizes: bool) -> dict[str, Any]:
    """`failure` says why the run did not finish, if so."""
    nodes = Counter(node.provider for node in run.nodes)
    groups = Counter(group.ep_name for group in run.groups)
    findings = sorted([*graph_findings(run), *gpu_findings(run)], key=lambda each: -each.seconds)
    return {
        "device": (run.gpu or TYPICAL_CPU).name,
        "is_dry_run": run.is_dry_run,
        "sizes": run.named_sizes,
        "weights": [dict(zip(("type", "elements", "bytes"), each, strict=True)) for each in run.weights],
        "placement": [
            {"provider": name, "nodes": count, "groups": groups[name]} for name, count in nodes.items()
        ],
        "memory": [
            {
                "provider": name,
                "weight_bytes": each.weight_bytes,
                "intermediate_bytes": each.intermediate_bytes,
            }
            for name, each in run.memory.items()
        ],
        "input_bytes": sum(run.input_bytes.values()),
        "output_bytes": sum(run.output_bytes.values()),
        "families": _families(run),
        "estimated_seconds": None if failure else run.seconds,
        "findings": [each._asdict() for each in findings],
        "caveats": _caveats(run, failure, has_given_sizes),
    }


def _families(run: RunEstimate) -> list[dict[str, Any]]:
    """Returns the totals of each provider's families of steps, the costliest first."""
    grouped: dict[tuple[str, str], list[EstimatedStep]] = {}
    for step in run.steps:
        grouped.setdefault((step.provider, step.cost.family), []).append(step)
    return [
        {
            "family": family,
            "provider": provider,
            "steps": len(steps),
            "bytes": sum(step.cost.bytes for step in steps),
            "flops": sum(step.cost.flops for step in steps),
            "estimated_seconds": total_seconds(steps),
            "kernels": dict(Counter(step.name for step in steps).most_common()),
        }
        for (provider, family), steps in sorted(grouped.items(), key=lambda item: -total_seconds(item[1]))
    ]


def _caveats(run: RunEstimate, failure: str | None, has_given_sizes: bool) -> list[str]:
    """Returns the sentences that say what the report leaves out."""
    caveats = []
    inner_sizes = (size for each in run.session.get_inputs() for size in each.shape[1:])
    if run.steps and not has_given_sizes and not all(isinstance(size, int) for size in inner_sizes):
        caveats.append(
            "Dynamic sizes were taken as 1. Costs depend on them: give yours with --dim, --shape or -i."
        )
    breaks = [step for step in run.steps if step.cost.family == StepFamily.GRAPH_BREAK]
    if run.is_dry_run and (breaks or (failure and run.steps)):
        caveats.append(
            "Past a graph break, sizes and branches follow placeholder data. Real ones may differ."
        )
    if any(step.name != HOST_READ for step in breaks):
        caveats.append("A loop's body is counted once, however often it runs.")
    if failure is not None:
        caveats.append(f"{'The run stopped early' if run.steps else 'There is no plan'}: {failure}")
    if CUDA not in run.session.get_providers():
        caveats.append("This session has no GPU. `--arch sm_90` shows the plan for one.")
    return caveats
