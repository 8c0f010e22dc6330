"""Lays out `gpurt inspect`'s summary on one screen, whatever the model."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpurt.cli.layout import (
    WIDTH,
    counted,
    fit_table,
    format_quantity,
    format_seconds,
    format_share,
    shorten,
    wrap,
)
from gpurt.roofline import StepFamily

HEIGHT = 40

_LABEL_WIDTH = 11
_MOST_TENSOR_ROWS, _MOST_FAMILY_ROWS = 4, 7
_LAYER_NUMBER, _KEY_OR_VALUE = re.compile(r"\d+"), re.compile(r"(key|value)$")


def summary_lines(model: Path, report: dict[str, Any], is_whole: bool) -> list[str]:
    """Returns the summary. If `is_whole` it omits no input, family or finding, and may exceed the screen."""
    summary = report["summary"]
    lines = [_title(model, summary)]
    for side in ("inputs", "outputs"):
        lines += _tensor_lines(side.capitalize(), report[side], is_whole)
    lines += _total_lines(summary)
    lines += _family_lines(summary, is_whole)
    caveats = [line for text in summary["caveats"] for line in wrap(text, "", 2)]
    footer = (
        []
        if is_whole
        else ["Times are roofline estimates. `gpurt bench --profile` measures; `--steps` lists more."]
    )
    ending = ["", *caveats, *footer] if caveats or footer else []
    room = None if is_whole else HEIGHT - len(lines) - len(ending)
    return [*lines, *_finding_lines(summary["findings"], room), *ending]


def _short_provider(name: str) -> str:
    return shorten(name.removesuffix("ExecutionProvider"), 20)


def _title(model: Path, summary: dict[str, Any]) -> str:
    device = (
        f"planned for a typical {summary['device']}" if summary["is_dry_run"] else f"for {summary['device']}"
    )
    seconds = summary["estimated_seconds"]
    time = f": an estimated {format_seconds(seconds)} a run" if seconds else ""
    rest = shorten(f", {device}{time}", WIDTH - 25)
    return shorten(str(model), WIDTH - len(rest)) + rest


def _tensor_lines(title: str, tensors: Sequence[dict[str, Any]], is_whole: bool) -> list[str]:
    """Lists inputs or outputs, with those that differ only by their layer on one row."""
    groups: dict[tuple[str, str], list[str]] = {}
    for each in tensors:
        dtype = re.sub(r"tensor\((\w+)\)", r"\1", each["type"])
        shape = ", ".join("?" if size is None else str(size) for size in each["shape"])
        pattern = _KEY_OR_VALUE.sub("*", _LAYER_NUMBER.sub("*", each["name"]))
        groups.setdefault((each["name"] if is_whole else pattern, f"{dtype}[{shape}]"), []).append(
            each["name"]
        )
    rows = [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", declared, len(names))
        for (pattern, declared), names in groups.items()
    ]
    if len(rows) > _MOST_TENSOR_ROWS and not is_whole:
        hidden = sum(count for _, _, count in rows[_MOST_TENSOR_ROWS - 1 :])
        rows[_MOST_TENSOR_ROWS - 1 :] = [(f"and {hidden:,} more", "", hidden)]
    labels = [title.ljust(_LABEL_WIDTH - 2), *[""] * len(rows)]
    cells = [[label, *row[:2]] for label, row in zip(labels, rows or [("none", "", 0)], strict=False)]
    return fit_table(cells, width=sys.maxsize if is_whole else WIDTH)


def _total_lines(summary: dict[str, Any]) -> list[str]:
    weights = (
        f"{format_quantity(each['elements'])} {each['type']} ({format_quantity(each['bytes'], 'B')})"
        for each in summary["weights"]
    )
    placement = (
        f"{counted(each['nodes'], 'node')} on {_short_provider(each['provider'])}"
        + f" in {each['groups']:,} groups" * (each["groups"] > 1)
        for each in summary["placement"]
    )
    memory = [
        f"{_short_provider(each['provider'])}: {format_quantity(each['weight_bytes'], 'B')} of weights, "
        f"{format_quantity(each['intermediate_bytes'], 'B')} of intermediates"
        for each in summary["memory"]
    ]
    if summary["output_bytes"]:
        sides = (format_quantity(summary[key], "B") for key in ("input_bytes", "output_bytes"))
        memory.append("{} in, {} out".format(*sides))
    texts = {
        "Sizes": (", ".join(f"{name}={size}" for name, size in summary["sizes"].items()), 2),
        "Weights": (", ".join(weights) or "none", 1),
        "Placement": (", ".join(placement), 1),
        "Memory": ("; ".join(memory), 2),
    }
    return [
        line for label, (text, most) in texts.items() for line in wrap(text, label.ljust(_LABEL_WIDTH), most)
    ]


def _family_lines(summary: dict[str, Any], is_whole: bool) -> list[str]:
    families = summary["families"]
    if not families:
        return []
    has_several_providers = len({each["provider"] for each in families}) > 1
    total = sum(each["estimated_seconds"] for each in families)

    def row(label: str, members: Sequence[dict[str, Any]], kernels: str) -> list[str]:
        steps, nbytes, flops, seconds = (
            sum(each[key] for each in members) for key in ("steps", "bytes", "flops", "estimated_seconds")
        )
        counts = (format_quantity(each) if each else "" for each in (nbytes, flops))
        return [label, f"{steps:,}", *counts, format_seconds(seconds), format_share(seconds / total), kernels]

    shown = len(families) if is_whole or len(families) <= _MOST_FAMILY_ROWS else _MOST_FAMILY_ROWS - 1
    rows = [["Family", "steps", "bytes", "FLOPs", "time", "share", "kernels"]]
    for each in families[:shown]:
        where = f" on {_short_provider(each['provider'])}" * has_several_providers
        is_break = each["family"] == StepFamily.GRAPH_BREAK
        rows.append(row(each["family"] + where, [each], "" if is_break else ", ".join(each["kernels"])))
    if rest := families[shown:]:
        rows.append(row(f"{len(rest)} more", rest, ""))
    return ["", *fit_table(rows, numeric=range(1, 6))]


def _finding_lines(findings: Sequence[dict[str, Any]], room: int | None) -> list[str]:
    """Returns as many findings as fit in `room` lines, each with its advice."""
    if not findings:
        return []
    blocks = []
    for each in findings:
        saving = f"{format_seconds(each['seconds']) if each['seconds'] else '':>8}  "
        most = 3 if room is not None else HEIGHT
        blocks.append([*wrap(each["problem"], saving, most), *wrap(each["advice"], f"{'->':>12} ", most)])
    while room is not None and blocks and 2 + sum(map(len, blocks)) > room:
        blocks.pop()
    shown = f" ({len(blocks)} of {len(findings)})" * (len(blocks) < len(findings))
    return [
        "",
        f"What costs most{shown}, and about what its cure would save",
        *(x for block in blocks for x in block),
    ]
