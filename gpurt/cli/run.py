"""`gpurt run`: runs a model once."""

import argparse
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from gpurt import dtypes
from gpurt.cli import error_metric
from gpurt.cli.feeds import add_feed_arguments, expected_outputs, make_feeds
from gpurt.cli.sessions import add_model_arguments, main_provider, open_session, session_options
from gpurt.cli.terminal import CommandError, add_json_argument, print_json, print_table, printable
from gpurt.drafts import drafting

_STATISTICS: dict[str, Any] = {"min": np.min, "mean": np.mean, "max": np.max}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a model once and sum up its outputs. Those of ONNX test data are checked."
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="save the outputs")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--profile", metavar="PREFIX", help="profile three runs, into PREFIX_<time>.json")
    error_metric.add_tolerance_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.output and arguments.output.suffix.lower() != ".npz":
        raise CommandError(
            f"the outputs are saved as a .npz file, so write -o {os.path.splitext(arguments.output)[0]}.npz"
        )
    if arguments.output and arguments.output.exists() and not arguments.overwrite:
        raise CommandError(f"{arguments.output} exists; --overwrite replaces it")
    if arguments.output and not arguments.output.parent.is_dir():
        raise CommandError(f"the output's folder {arguments.output.parent} does not exist; create it first")
    if arguments.profile and not (folder := Path(f"{arguments.profile}_").parent).is_dir():
        raise CommandError(f"the profile's folder {folder} does not exist; create it first")
    options = session_options(arguments)
    options.enable_profiling, options.profile_file_prefix = bool(arguments.profile), arguments.profile or ""
    session = open_session(arguments, options)
    feeds, expected = make_feeds(session, arguments), expected_outputs(session, arguments)
    for _ in range(3 if arguments.profile else 1):  # the third is the first that a GPU only replays
        results = session.run(None, feeds)
    outputs = {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}
    if arguments.output:
        _save_npz(outputs, arguments.output)

    errors = {name: error_metric.error_between(outputs[name], array) for name, array in expected.items()}
    tolerance = arguments.tolerance
    if tolerance is None:
        tolerance = error_metric.tolerance_for(error_metric.dtypes_of(expected.values()))
    agrees = all(error <= tolerance for error in errors.values())
    rows = [
        {"name": each.name, "type": each.type, **_summarize_output(outputs[each.name])}
        for each in session.get_outputs()
    ]
    provider, profile = main_provider(session), session.end_profiling()
    if arguments.json:
        report = {"provider": provider, "outputs": rows, "profile": profile or None}
        checked = {name: error_metric.error_for_json(error) for name, error in errors.items()}
        print_json(report | {"errors": checked, "agrees": agrees} if errors else report)
    else:
        print(f"Ran on {provider}")
        cells = ([_format_cell(value) for value in row.values()] for row in rows)
        print_table([["output", "type", "shape", *_STATISTICS], *cells])
        for name, error in errors.items():
            verdict = "agrees with" if error <= tolerance else "DIFFERS from"
            print(printable(f"{name} {verdict} the test data: error {error_metric.format_error(error)}"))
        if profile:
            print(printable(f"Profile: {profile}"))
    return int(not agrees)


def _summarize_output(result: Any) -> dict[str, Any]:
    summary: dict[str, Any] = dict.fromkeys(("shape", *_STATISTICS))
    if isinstance(result, np.ndarray):
        summary["shape"] = list(result.shape)
        if result.size and result.dtype in dtypes.ARITHMETIC | dtypes.NARROW:
            with np.errstate(all="ignore"):
                values = {name: float(f(result.astype(np.float64))) for name, f in _STATISTICS.items()}
            summary |= {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
    return summary


def _format_cell(value: object) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _save_npz(outputs: Mapping[str, Any], path: Path) -> None:
    """Saves the outputs. `np.savez` would refuse the name `file`, and keep one that leaves the archive."""
    with drafting(path) as draft:
        with zipfile.ZipFile(draft.new / path.name, "w") as archive:
            for name, array in outputs.items():
                if not isinstance(array, np.ndarray):
                    raise CommandError(f"the output {name!r} is not a tensor, so a .npz file cannot hold it")
                if name.startswith(("/", "\\")) or ".." in name or "\0" in name:
                    name = quote(name, safe="")
                if array.dtype == dtypes.STRING:
                    array = array.astype(str)
                elif array.dtype.isbuiltin != 1:  # the format would keep only the bytes of ml_dtypes' types
                    array = array.astype(np.float32)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
        draft.publish()
