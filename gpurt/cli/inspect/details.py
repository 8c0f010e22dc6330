"""The long part of `gpurt inspect`'s report: every node, plan and step."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

import gpurt
from gpurt.cli.layout import format_quantity
from gpurt.cli.terminal import CommandError, printable
from gpurt.roofline import StepCost


def cost_of(step: str) -> StepCost:
    """Returns the cost of a line of `explain()`. A plugin's steps have none."""
    return getattr(step, "cost", StepCost())


def make_report(session: gpurt.InferenceSession) -> dict[str, Any]:
    explanation = session.explain()
    return {
        "inputs": list(map(dataclasses.asdict, session.get_inputs())),
        "outputs": list(map(dataclasses.asdict, session.get_outputs())),
        "nodes": list(map(dataclasses.asdict, explanation.placements)),
        "plans": [
            {
                "provider": plan.provider,
                "graph_break": plan.graph_break or None,
                "guards": plan.guards,
                "steps": [
                    {"step": step, "nodes": getattr(step, "origins", ()), **cost_of(step)._asdict()}
                    for step in plan.steps
                ],
                "kernels": list(map(dataclasses.asdict, plan.choices)),
                "declined": plan.notes,
            }
            for plan in explanation.plans
        ],
    }


def kernel_source(report: dict[str, Any], number: int) -> str:
    steps = [each["step"] for plan in report["plans"] for each in plan["steps"]]
    if number > len(steps):
        raise CommandError(f"there is no step {number}: the last is {len(steps)}, as --steps shows")
    source: str = getattr(steps[number - 1], "source", "")
    if not source:
        raise CommandError(
            f"step {number} is not one of gpurt's CUDA kernels: {steps[number - 1]} "
            "(--steps lists the others, and --arch sm_90 plans for a GPU that is absent)"
        )
    return source


def print_placements(report: dict[str, Any], lists_nodes: bool) -> None:
    """Prints each provider's operators, and the nodes that another declined, or else all its nodes."""
    nodes = report["nodes"]
    for provider, count in Counter(node["provider"] for node in nodes).items():
        print("\n" + printable(f"{provider} runs {count} nodes"))
        own = [node for node in nodes if node["provider"] == provider]
        kinds = Counter(node["op_type"] for node in own).most_common()
        print(printable("  " + ", ".join(f"{count} {op_type}" for op_type, count in kinds)))
        for node in own:
            if lists_nodes or node["declined"]:
                reasons = "".join(f"; not on {name}: {reason}" for name, reason in node["declined"].items())
                print(printable(f"    {node['op_type']} {node['name']!r}{reasons}"))


def print_plans(report: dict[str, Any]) -> None:
    number = 0
    for plan in report["plans"]:
        after = f", after a graph break at {plan['graph_break']}" * bool(plan["graph_break"])
        print("\n" + printable(f"Plan on {plan['provider']}{after}"))
        _print_section("Assumes", plan["guards"])
        print(f"  Steps{'bytes':>9}{'FLOPs':>7}")
        for step in plan["steps"]:
            number += 1
            nbytes, flops = (format_quantity(step[key]) if step[key] else "" for key in ("bytes", "flops"))
            print(printable(f"{number:>7}{nbytes:>9}{flops:>7}  {step['step']}"))
            for fused in step["nodes"][1:]:
                print(printable(f"{'':27}fused: {fused}"))
        _print_section("Kernels", (f"{each['problem']}: {each['chosen']}" for each in plan["kernels"]))
        _print_section("Fusions declined", plan["declined"])


def _print_section(title: str, lines: Iterable[str]) -> None:
    for index, line in enumerate(lines):
        print(f"  {title}\n" * (index == 0) + printable(f"    {line}"))
