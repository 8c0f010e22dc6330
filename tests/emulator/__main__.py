"""Runs a Python program, and the processes that it starts, on the emulated GPU."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .accounting import sum_reports
from .faults import REPORT_VARIABLE
from .machine import DRIVERS, Machine

STARTUP = Path(__file__).resolve().parent / "startup"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.emulator",
        usage="%(prog)s [--arch ARCH] [--gpus N] [--driver STATE] [--stats FILE] SCRIPT|-m MODULE [ARG...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--arch", default="sm_90", help="the GPU to emulate, or several: sm_80,sm_90")
    parser.add_argument("--gpus", type=int, metavar="N", help="how many (default: one of each)")
    parser.add_argument("--driver", choices=DRIVERS, default="current", help="the state of their driver")
    parser.add_argument("--stats", type=Path, metavar="FILE", help="where to write the totals, as JSON")
    # Everything from the script or `-m` on belongs to the program, options included.
    words, own = sys.argv[1:], 0
    while own < len(words) and words[own].startswith("-") and not words[own].startswith("-m"):
        own += 2 if words[own] in ("--arch", "--gpus", "--driver", "--stats") else 1
    arguments = parser.parse_args(words[:own])
    arguments.program = words[own:]
    if arguments.program in ([], ["-m"]):
        parser.error("name a script, or a module with -m")
    try:
        arguments.gpus = Machine.of(arguments.arch, arguments.gpus).gpus
    except ValueError as error:
        parser.error(str(error))
    return arguments


def run(arguments: argparse.Namespace, report: str) -> int:
    search_path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {
        "PYTHONPATH": search_path,
        "GPURT_EMULATOR_ARCH": arguments.arch,
        "GPURT_EMULATOR_GPUS": str(arguments.gpus),
        "GPURT_EMULATOR_DRIVER": arguments.driver,
        REPORT_VARIABLE: report,
    }
    child = subprocess.Popen(
        [sys.executable, *arguments.program], env=os.environ | environment, close_fds=False
    )
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the child as well
    signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    status = child.wait()
    return status if status >= 0 else 128 - status


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="gpurt-emulator-report-", ignore_cleanup_errors=True) as report:
        status = run(arguments, report)
        totals = sum_reports(Path(report))
        faults = [line for path in Path(report).glob("*.faults") for line in path.read_text().splitlines()]
    if arguments.stats:
        arguments.stats.write_text(json.dumps(totals, indent=2) + "\n")
    for fault in dict.fromkeys(faults):
        print(f"emulated GPU: {fault}", file=sys.stderr)
    return status or int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
