"""Records and raises faults: the bugs that the emulator finds in a program."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

# `python -m tests.emulator` names a folder here, where each process leaves its faults and its totals.
REPORT_VARIABLE = "GPURT_EMULATOR_REPORT"


class Fault(BaseException):
    """A bug in the program, or something that the emulator does not model.

    It is not an `Exception`, so that no handler meant for CUDA errors swallows it.
    """


_unraised: list[Fault] = []
_unclaimed: list[Fault] = []
_expected = False


def record(message: str) -> Fault:
    """Notes a fault, and returns it for the caller to raise."""
    fault = Fault(message)
    _unclaimed.append(fault)
    if not _expected and os.path.isdir(folder := os.environ.get(REPORT_VARIABLE, "")):
        with open(os.path.join(folder, f"{os.getpid()}.faults"), "a") as report:
            print(message, file=report)
    return fault


def defer(message: str) -> None:
    """Notes a fault in queued work, for the next synchronisation to raise."""
    _unraised.append(record(message))


def raise_deferred() -> None:
    if _unraised:
        first = _unraised[0]  # the others most likely follow from it
        _unraised.clear()
        raise first


def print_deferred() -> None:
    for fault in _unraised:
        print(f"emulated GPU: {fault}", file=sys.stderr)


def take_recorded() -> list[Fault]:
    """Returns and forgets the faults that `expect_fault` has not claimed."""
    taken = _unclaimed.copy()
    _unclaimed.clear()
    _unraised.clear()
    return taken


@contextlib.contextmanager
def expect_fault(pattern: str) -> Iterator[list[Fault]]:
    """Asserts that the body raises a matching `Fault`, and claims the body's faults, which it yields."""
    global _expected
    claimed, earlier = [], len(_unclaimed)
    _expected = True
    try:
        yield claimed
    except Fault as fault:
        if not re.search(pattern, str(fault)):
            raise AssertionError(f"expected a fault matching {pattern!r}, not: {fault}") from fault
    else:
        raise AssertionError(f"expected a fault matching {pattern!r}")
    finally:
        _expected = False
        claimed += _unclaimed[earlier:]
        del _unclaimed[earlier:]
