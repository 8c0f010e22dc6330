"""`gpurt bench`: times a model, beside onnxruntime if that is installed."""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import psutil

import gpurt
from gpurt.cli.feeds import add_feed_arguments, make_feeds, shapes_of, showing_shapes
from gpurt.cli.model_files import SourceModel, source_model
from gpurt.cli.sessions import (
    add_model_arguments,
    at_least,
    import_onnxruntime,
    main_provider,
    open_session,
    session_options,
)
from gpurt.cli.terminal import (
    CPU,
    CUDA,
    CommandError,
    add_json_argument,
    one_line,
    print_json,
    print_status,
    print_table,
    show_warnings_plainly,
)
from gpurt.dtypes import NDArray

_WARM_UP_RUNS = 2
_SECONDS, _FEWEST_RUNS = 3, 5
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time run() from host arrays to host arrays. Each runtime gets a process of its own."
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument("--runs", type=at_least(1), metavar="N", help=f"default: {_SECONDS} seconds' worth")
    parser.add_argument("--alone", action="store_true", help="leave onnxruntime out")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    print_status("Timing gpurt...")
    feeds, ours = _in_new_process(_time_gpurt, arguments)
    source = ours.pop("source")
    baselines = _time_baselines(arguments, source, feeds, ours["provider"]) if source else {}
    results = {"gpurt": ours} | baselines
    fastest = min(each["p50_ms"] for each in results.values())
    advice = _try_lower_precisions(arguments, results, fastest) if ours["p50_ms"] > _NOISE * fastest else None
    if arguments.json:
        print_json({"shapes": shapes_of(feeds), **results, **({"advice": advice} if advice else {})})
        return
    rows = [
        [label, *(_format_cell(each[key]) for each in results.values())] for key, label in _FIGURES.items()
    ]
    print_table([["", *results], *(row for row in rows if any(row[1:]))])
    if advice:
        print(f"\n{advice}")


def _time_baselines(
    arguments: argparse.Namespace, source: SourceModel, feeds: Mapping[str, NDArray], provider: str
) -> dict[str, Any]:
    """Times onnxruntime at gpurt's precision, and on a GPU also with its default, TF32."""
    results, options = {}, {"use_tf32": "0", **dict(arguments.option)}
    try:
        if theirs := _in_new_process(_time_onnxruntime, arguments, source, feeds, provider, options):
            results["onnxruntime"] = theirs
            if theirs["provider"] == CUDA and options != {"use_tf32": "1"}:
                results["onnxruntime by default"] = _in_new_process(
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
                _, figures = _in_new_process(_time_gpurt, changed)
            except gpurt.Fail:  # a compiled model keeps the precision that it was built with
                break
            del figures["source"]
            results[f"gpurt, {option}=1"] = figures
            if figures["p50_ms"] <= _NOISE * fastest:
                return f"`--option {option}=1` closes the gap: {cost}. `gpurt check` shows the effect."
    return "No option closes the gap. Try `gpurt tune`, and see `gpurt inspect` for what is not fused."


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), show_warnings_plainly) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise CommandError("the process that ran the model died, perhaps for lack of memory") from None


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

        first, *_ = (timed() for _ in range(1 + _WARM_UP_RUNS))
        times = [timed() for _ in range(self._runs or _FEWEST_RUNS)]
        stop = time.perf_counter() + _SECONDS - sum(times)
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


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
