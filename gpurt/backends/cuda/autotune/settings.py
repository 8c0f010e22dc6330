"""The options and environment variables that control tuning."""

import enum
import os
from dataclasses import dataclass
from pathlib import Path

from gpurt import errors
from gpurt.ep.provider import EpInfo

TUNING_VARIABLE, SELF_TEST_VARIABLE = "GPURT_TUNING", "GPURT_SELF_TEST"


class TuningMode(enum.Enum):
    OFF = "0"
    FIRST_USE = "1"  # the best few candidates, within a time budget
    EXHAUSTIVE = "exhaustive"  # every candidate, again, with a progress bar


@dataclass(frozen=True)
class TuningSettings:
    mode: TuningMode
    file: Path | None  # replaces the tuning cache

    @classmethod
    def of(cls, info: EpInfo) -> "TuningSettings":
        """Reads the `tuning` and `tuning_file` options. Deterministic compute switches tuning off."""
        name = "tuning" if "tuning" in info.options else TUNING_VARIABLE
        given = info.options.get("tuning", os.environ.get(TUNING_VARIABLE) or "1")
        try:
            mode = TuningMode({"false": "0", "true": "1"}.get(given.lower(), given))
        except ValueError:
            raise errors.InvalidArgument(f"{name} must be '1', '0' or 'exhaustive', not {given!r}") from None
        file = info.options.get("tuning_file")
        return cls(TuningMode.OFF if info.use_deterministic_compute else mode, Path(file) if file else None)


def wants_self_test() -> bool:
    return os.environ.get(SELF_TEST_VARIABLE) != "0"
