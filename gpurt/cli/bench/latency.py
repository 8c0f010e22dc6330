"""Times a model's runs at one set of sizes, beside onnxruntime if that is installed."""

import argparse
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import psutil

import gpurt
from gpurt.cli.bench.child_process import in_new_process
from gpurt.cli.feeds import make_feeds, shapes_of, showing_shapes
from gpurt.cli.model_files import SourceModel, source_model
from gpurt.cli.sessions import (
    import_onnxruntime,
    main_provider,
    open_session,
    session_options,
)
from gpurt.cli.terminal import (
    CPU,
    CUDA,
    CommandError,
    one_line,
    print_status,
    print_table,
)
from gpurt.dtypes import NDArray

WARM_UP_RUNS = 2
SECONDS, _FEWEST_RUNS = 3, 5
_NOISE = 1.05
_PRECISION_OPTIONS = {
    "use_tf32": "it rounds float32 operands to 10 bits, as onnxruntime does by default",
    "use_float16": "it computes in float16 where the values allow",
}
_FIGURES = {
    "provider": "provider",
    "load_ms": "load, ms",
    "first_run_ms": "first run, ms",
    "p50_ms": "median, ms",
    "p90_ms": "90th percentile, ms",
    "p99_ms": "99th percentile, ms",
    "runs_per_second": "runs a second",
    "runs": "runs timed",
    "host_mb": "host memory, MB",
    "device_mb": "GPU memory, MB",
}


def compare(arguments: argparse.Namespace, tries_precisions: bool) -> dict[str, Any]:
    """Returns each runtime's figures. With `tries_precisions`, it looks for what would close a gap."""
    print_status("Timing gpurt...")
    feeds, ours = in_new_process(_time_gpurt, arguments)
    source = ours.pop("source")
    baselines = _time_baselines(arguments, source, feeds, ours["provider"]) if source else {}
    results = {"gpurt": ours} | baselines
    fastest = min(each["p50_ms"] for each in results.values())
    is_behind = tries_precisions and ours["p50_ms"] > _NOISE * fastest
    advice = _try_lower_precisions(arguments, results, fastest) if is_behind else None
    return {"shapes": shapes_of(feeds), **results, **({"advice": advice} if advice else {})}


def print_report(report: Mapping[str, Any]) -> None:
    results = {name: each for name, each in report.items() if name.startswith(("gpurt", "onnxruntime"))}
    rows = [
        [label, *(format_figure(each[key]) for each in results.values())] for key, label in _FIGURES.items()
    ]
    print_table([["", *results], *(row for row in rows if any(row[1:]))])
    if "advice" in report:
        print(f"\n{report['advice']}")


def _time_baselines(
    arguments: argparse.Namespace, source: SourceModel, feeds: Mapping[str, NDArray], provider: str
) -> dict[str, Any]:
    """Times onnxruntime at gpurt's precision, and on a GPU also with its default, TF32."""
    results, options = {}, {"use_tf32": "0", **dict(arguments.option)}
    try:
        if theirs := in_new_process(_time_onnxruntime, arguments, source, feeds, provider, options):
            results["onnxruntime"] = theirs
            if theirs["provider"] == CUDA and options != {"use_tf32": "1"}:
                results["onnxruntime by default"] = in_new_process(
                    _time_onnxruntime, arguments, source, feeds, provider, {}
                )
    except CommandError as error:
        print_status(f"gpurt: warning: {one_line(str(error))}")
    return results


def _try_lower_precisions(
    arguments: argparse.Namespace, results: dict[str, Any], fastest: float
) -> str | None:
    """Times gpurt with TF32 and with float16, adds the figures to `results`, and returns advice."""
    ours = results["gpurt"]
    if ours["provider"] != CUDA:
        return None
    for option, cost in _PRECISION_OPTIONS.items() if ours["has_float32_math"] else ():
        if option not in dict(arguments.option):
            changed = argparse.Namespace(**vars(arguments) | {"option": [*arguments.option, (option, "1")]})
            print_status(f"Timing gpurt with {option}=1...")
            try:
                _, figures = in_new_process(_time_gpurt, changed)
            except gpurt.Fail:  # a compiled model keeps the precision that it was built with
                break
            del figures["source"]
            results[f"gpurt, {option}=1"] = figures
            if figures["p50_ms"] <= _NOISE * fastest:
                return f"`--option {option}=1` closes the gap: {cost}. `gpurt check` shows the effect."
    return "No option closes the gap. See `--profile` and `gpurt inspect`, and try `gpurt tune`."


def _time_gpurt(arguments: argparse.Namespace) -> tuple[dict[str, NDArray], dict[str, Any]]:
    meter = _SessionMeter(arguments)
    session = meter.load(lambda: open_session(arguments))
    feeds = make_feeds(session, arguments)
    with showing_shapes(feeds):
        figures = meter.measure(session, feeds)
    problems = (choice.problem for plan in session.explain().plans for choice in plan.choices)
    has_float32_math = any("dtype=float32" in problem for problem in problems)
    figures |= {"provider": main_provider(session), "has_float32_math": has_float32_math, "source": None}
    try:
        figures["source"] = None if arguments.alone else source_model(arguments.model, session)
    except CommandError as error:
        print_status(f"gpurt: warning: onnxruntime is left out: {one_line(str(error))}")
    return feeds, figures


def _time_onnxruntime(
    arguments: argparse.Namespace,
    source: SourceModel,
    feeds: Mapping[str, NDArray],
    provider: str,
    cuda_options: Mapping[str, str],
) -> dict[str, Any] | None:
    if (runtime := import_onnxruntime()) is None:
        return None
    print_status("Timing onnxruntime...")
    options, providers = session_options(arguments, runtime, source.config), list[Any]([CPU])
    options.log_severity_level = 4
    if provider == CUDA and CUDA in runtime.get_available_providers():
        providers.insert(0, (CUDA, cuda_options))
    try:
        meter = _SessionMeter(arguments)
        session = meter.load(lambda: runtime.InferenceSession(source.path, options, providers))
        return meter.measure(session, feeds)
    except Exception as error:  # its errors have no common base
        raise CommandError(f"onnxruntime cannot run this: {error}") from None


class _SessionMeter:
    """Measures a session's load time, latency, and the memory added since this was made."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._runs = arguments.runs
        self._host, self._device = psutil.Process().memory_info().rss, gpurt.get_used_gpu_memory()

    def load(self, make: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        session = make()
        self._load_seconds = time.perf_counter() - start
        return session

    def measure(self, session: Any, feeds: Mapping[str, NDArray]) -> dict[str, Any]:
        def timed() -> float:
            start = time.perf_counter()
            session.run(None, feeds)
            return time.perf_counter() - start

        first, *_ = (timed() for _ in range(1 + WARM_UP_RUNS))
        times = [timed() for _ in range(self._runs or _FEWEST_RUNS)]
        stop = time.perf_counter() + SECONDS - sum(times)
        while not self._runs and time.perf_counter() < stop:
            times.append(timed())
        provider, used = session.get_providers()[0], gpurt.get_used_gpu_memory()
        return {
            "provider": provider,
            "load_ms": 1000 * self._load_seconds,
            "first_run_ms": 1000 * first,
            **{f"p{rank}_ms": 1000 * float(np.percentile(times, rank)) for rank in (50, 90, 99)},
            "runs_per_second": len(times) / sum(times),
            "runs": len(times),
            "host_mb": (psutil.Process().memory_info().rss - self._host) / 1e6,
            "device_mb": (used - self._device) / 1e6 if provider == CUDA and used else None,
        }


def format_figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
