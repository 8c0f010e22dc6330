"""Plots latency by load from guidellm's report: `python -m bench.load_curves load.json FILE.svg`."""

import json
import sys
from pathlib import Path

from gpurt.cli.bench.plots import Panel, draw

_LOAD = "concurrent clients"


def main(report: Path, figure: Path) -> None:
    benchmarks = json.loads(report.read_text())["benchmarks"]
    runs = {each["config"]["strategy"]["streams"]: each["metrics"] for each in benchmarks}

    def percentiles(metric: str) -> dict[str, dict[int, float]]:
        return {
            label: {clients: run[metric]["successful"]["percentiles"][key] for clients, run in runs.items()}
            for label, key in [("median", "p50"), ("95th percentile", "p95")]
        }

    rates = {clients: run["output_tokens_per_second"]["total"]["mean"] for clients, run in runs.items()}
    panels = [
        Panel("Time to first token", _LOAD, "ms", percentiles("time_to_first_token_ms")),
        Panel("Time between tokens", _LOAD, "ms", percentiles("inter_token_latency_ms")),
        Panel("Throughput", _LOAD, "output tokens/s", {"all clients": rates}),
    ]
    draw(panels, figure)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
