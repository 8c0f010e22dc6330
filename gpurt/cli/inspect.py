"""`gpurt inspect`: says what a session does with a model, and why."""

import argparse
import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

import gpurt
from gpurt.cli.feeds import add_feed_arguments, make_feeds
from gpurt.cli.sessions import add_model_arguments, at_least, open_session
from gpurt.cli.terminal import (
    CommandError,
    add_json_argument,
    one_line,
    print_json,
    print_status,
    print_table,
    printable,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show a model's inputs, outputs and placement, then run it to show its plan."
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument("--nodes", action="store_true", help="list every node, and not only the counts")
    parser.add_argument(
        "--kernel", type=at_least(1), metavar="STEP", help="print that step's CUDA source alone"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    session = open_session(arguments)
    try:
        session.run(None, make_feeds(session, arguments))
    except (CommandError, gpurt.InvalidArgument) as error:
        if arguments.kernel or arguments.input or arguments.dim or arguments.shape:
            raise
        print_status(
            f"gpurt: warning: there is no plan to show without --input or --dim: {one_line(str(error))}"
        )
    explanation = session.explain()
    if arguments.kernel:
        steps = [step for plan in explanation.plans for step in plan.steps]
        source = _kernel_source(steps, arguments.kernel)
        if arguments.json:
            print_json({"source": source})
        else:
            print(source)
        return
    report = {
        "inputs": list(map(dataclasses.asdict, session.get_inputs())),
        "outputs": list(map(dataclasses.asdict, session.get_outputs())),
        "nodes": list(map(dataclasses.asdict, explanation.placements)),
        "plans": [
            {
                "provider": plan.provider,
                "guards": plan.guards,
                "steps": [{"step": step, "nodes": getattr(step, "origins", ())} for step in plan.steps],
                "kernels": list(map(dataclasses.asdict, plan.choices)),
                "declined": plan.notes,
            }
            for plan in explanation.plans
        ],
    }
    if arguments.json:
        print_json(report)
    else:
        _print_report(report, arguments.nodes)


def _kernel_source(steps: list[str], number: int) -> str:
    if number > len(steps):
        raise CommandError(f"there is no step {number}: the last is {len(steps)}")
    source: str = getattr(steps[number - 1], "source", "")
    if not source:
        raise CommandError(f"step {number} is not one of gpurt's CUDA kernels: {steps[number - 1]}")
    return source


def _print_report(report: dict[str, Any], lists_nodes: bool) -> None:
    for title in ("inputs", "outputs"):
        print(title.capitalize())
        print_table([["", each["name"], each["type"], str(each["shape"])] for each in report[title]])
    nodes = report["nodes"]
    for provider, count in Counter(node["provider"] for node in nodes).items():
        print(printable(f"{provider} runs {count} nodes"))
        own = [node for node in nodes if node["provider"] == provider]
        kinds = Counter(node["op_type"] for node in own).most_common()
        print(printable("  " + ", ".join(f"{count} {op_type}" for op_type, count in kinds)))
        for node in own:
            if lists_nodes or node["declined"]:
                reasons = "".join(f"; not on {name}: {reason}" for name, reason in node["declined"].items())
                print(printable(f"    {node['op_type']} {node['name']!r}{reasons}"))
    number = 0
    for plan in report["plans"]:
        print(printable(f"Plan on {plan['provider']}"))
        _print_section("Assumes", plan["guards"])
        print("  Steps")
        for step in plan["steps"]:
            number += 1
            print(printable(f"    {number:>3}  {step['step']}"))
            for fused in step["nodes"][1:]:
                print(printable(f"           fused: {fused}"))
        _print_section("Kernels", (f"{each['problem']}: {each['chosen']}" for each in plan["kernels"]))
        _print_section("Fusions declined", plan["declined"])


def _print_section(title: str, lines: Iterable[str]) -> None:
    for index, line in enumerate(lines):
        print(f"  {title}\n" * (index == 0) + printable(f"    {line}"))
