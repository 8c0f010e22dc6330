"""Keeps the results so far on disk, as JSON and as Markdown."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.gpu.harness import OURS, Figures, Result
from bench.gpu.targets import ONNXRUNTIME, ONNXRUNTIME_GRAPH, SHARE_OF_COPY, TARGETS, Target
from gpurt.cli.bench import plots

COPY = "copy"
# A title, the cases with their size as a group, what that size is, and the figure.
_CURVES = [
    ("Decode attention, BNSH", r"attention/decode-(\d+)", "tokens of context", "GB/s"),
    ("Causal prefill attention", r"attention/prefill-(\d+)", "tokens", "TFLOP/s"),
    ("Llama-3.1-8B float16 decode", r"decode/llama-float16(?:-x(\d+))?", "batch", "tokens/s"),
    ("BERT-base float16", r"network/bert-float16-x(\d+)", "batch", "items/s"),
    ("ResNet-50 float16", r"network/resnet-float16-x(\d+)", "batch", "items/s"),
]


class Report:
    def __init__(self, folder: Path, machine: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._machine = machine
        self.results: list[Result] = []
        self._save()

    def add(self, result: Result) -> None:
        copy = self._ours(COPY)
        if "GB/s" in result.figures and "GB/s" in copy:
            result.figures[SHARE_OF_COPY] = 100 * result.figures["GB/s"] / copy["GB/s"]
        self.results.append(result)
        self._save()

    @property
    def failures(self) -> list[Result]:
        """gpurt's cases that did not show a right answer. A peer's trouble is no failure."""
        return [result for result in self.results if result.runtime == OURS and result.status != "ok"]

    def summary(self) -> str:
        """The targets that were measured, and a count of the cases."""
        rows = [row for target in TARGETS if (row := self._judge(target))]
        targets = _table(["What", OURS, "Target on an H100", "Met", "Best peer"], rows) if rows else ""
        ours = sum(result.runtime == OURS for result in self.results)
        return f"{targets}{ours - len(self.failures)} of gpurt's {ours} cases gave right answers.\n"

    def markdown(self) -> str:
        machine = ", ".join(f"{name} {value}" for name, value in self._machine.items())
        text = f"# GPU report\n\n{machine}\n\n{self.summary()}"
        for group in dict.fromkeys(_group(result) for result in self.results):
            results = [result for result in self.results if _group(result) == group]
            names = list(dict.fromkeys(result.name for result in results))
            results.sort(key=lambda result: names.index(result.name))  # each peer beside gpurt
            columns = list(dict.fromkeys(name for result in results for name in result.figures))
            rows = [
                [result.name, result.runtime, _outcome(result), *(result.figures.get(c, "") for c in columns)]
                for result in results
            ]
            text += f"\n## {group}\n\n{_table(['Case', 'Runtime', 'Status', *columns], rows)}"
        return text

    def plot(self) -> None:
        """Writes report.svg, if any figure that varies with a size was measured."""
        panels = []
        for title, pattern, size, figure in _CURVES:
            lines: dict[str, dict[int, float]] = {}
            for result in self.results:
                if (match := re.fullmatch(pattern, result.name)) and figure in result.figures:
                    lines.setdefault(result.runtime, {})[int(match[1] or 1)] = result.figures[figure]
            if lines:
                panels.append(plots.Panel(title, size, figure, lines))
        if panels:
            plots.draw(panels, self._folder / "report.svg")

    def _ours(self, name: str) -> Figures:
        return next((each.figures for each in self.results if (each.name, each.runtime) == (name, OURS)), {})

    def _judge(self, target: Target) -> list[object] | None:
        """Returns the summary's row for a target, or None if gpurt's figure was not measured."""
        if (ours := self._ours(target.case).get(target.figure)) is None:
            return None
        figures = self._by_runtime(target.baseline_case or target.case, target.figure)
        baselines = {
            runtime: figures[runtime] for runtime in target.baselines or figures if runtime in figures
        }
        absent = () if ONNXRUNTIME in self._machine else (ONNXRUNTIME, ONNXRUNTIME_GRAPH)
        if set(target.baselines) - {*baselines, *absent}:  # a win over the peer's second best is none
            return [target.label, "", f"≥ {target.least}", "a peer did not run", ""]
        if target.baselines:
            ours /= max(baselines.values())
        peers = [(figure, runtime) for runtime, figure in baselines.items() if runtime != OURS]
        best = "{} ({})".format(*map(_cell, max(peers))) if peers else ""
        return [target.label, ours, f"≥ {target.least}", _verdict(ours >= target.least), best]

    def _by_runtime(self, name: str, figure: str) -> dict[str, float]:
        results = (each for each in self.results if each.name == name and figure in each.figures)
        return {each.runtime: each.figures[figure] for each in results}

    def _save(self) -> None:
        content = {"machine": self._machine, "results": list(map(dataclasses.asdict, self.results))}
        for name, text in (("report.json", json.dumps(content, indent=1)), ("report.md", self.markdown())):
            draft = self._folder / f"{name}.part"
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._folder / name)


def one_line(result: Result) -> str:
    figures = "".join(f", {name} {_cell(value)}" for name, value in result.figures.items())
    return f"{result.name} [{result.runtime}] {_outcome(result)}{figures}"


def _group(result: Result) -> str:
    return result.name.partition("/")[0]


def _outcome(result: Result) -> str:
    """The status, with the traceback's line that names the exception. The JSON has the whole traceback."""
    after_frames = result.error.rpartition("Traceback (most recent call last):")[2]
    cause = next((line for line in after_frames.splitlines() if line[:1].strip()), "")
    return f"{result.status}: {cause[:200]}" if cause else result.status


def _verdict(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value).replace("|", "\\|")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines) + "\n"
