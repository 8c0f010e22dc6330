"""Finds performance problems in ptxas's log, which the emulator cannot see in the PTX."""

import re

_PERFORMANCE_WARNINGS = re.compile(
    r"""wgmma.mma_async\ instructions\ are\ serialized
      | 'setmaxnreg'\ ignored
      | warpgroup\.(arrive|wait)\ is\ injected
      | \b[1-9]\d*\ bytes\ spill""",
    re.VERBOSE,
)


def performance_warnings(log: str) -> list[str]:
    """The lines that tell of serialised `wgmma`, an added fence or wait, ignored `setmaxnreg`, or spills."""
    return [line.strip() for line in log.splitlines() if _PERFORMANCE_WARNINGS.search(line)]
