"""The tuning cache on disk: a JSON object with a `TuningResult` for each tuning key."""

import contextlib
import dataclasses
import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from gpurt import caches, errors
from gpurt.backends.cuda.autotune.settings import TuningSettings
from gpurt.backends.cuda.target import CudaTarget, TuningResult
from gpurt.backends.cuda.versions import build_digest, software_versions

_LOCK_SECONDS = 2
_MALFORMED = (ValueError, TypeError, OverflowError, RecursionError)
_MARKER, _CRASHED = ".checking", "a process ended while checking it"


@dataclass(frozen=True)
class TuningStore:
    """One file of tuning results: in gpurt's cache folder, or the user's `tuning_file`."""

    path: Path
    is_user_file: bool = False  # then a failure to read or write it is an error, and not a miss

    @classmethod
    def for_gpu(cls, settings: TuningSettings, target: CudaTarget) -> "TuningStore":
        """Returns the user's file if there is one, and otherwise the cache for this GPU and software."""
        if settings.file is not None:
            return cls(settings.file, is_user_file=True)
        # A session that has fewer candidates must not decide a problem for one that has them all.
        is_restricted = target.precompiled is not None or bool(target.disabled)
        extra = (sorted(target.precompiled or ()), sorted(target.disabled)) if is_restricted else ()
        name = f"{_file_prefix(target)}-{'restricted' if is_restricted else 'all'}"
        return cls(caches.TUNING.folder / f"{name}-{machine_digest(target, extra)}.json")

    def read(self) -> dict[str, TuningResult]:
        """Returns the results by tuning key. A damaged cache reads as empty."""
        try:
            results = {key: _parse_result(entry) for key, entry in _read_json_object(self.path).items()}
        except (OSError, *_MALFORMED) as error:
            if self.is_user_file:
                raise errors.InvalidArgument(
                    f"the tuning file {str(self.path)!r} cannot be read: {error}. "
                    "Name one that `gpurt tune MODEL --out FILE` wrote"
                ) from None
            return {}
        if not self.is_user_file:
            caches.mark_used(self.path)
        return results

    def update(self, results: Mapping[str, TuningResult]) -> None:
        """Merges results into the file, under a lock, since other processes may be adding theirs."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not (self.is_user_file or self.path.exists()):
                caches.TUNING.trim()
            with caches.lock_for(self.path).acquire(_LOCK_SECONDS):
                known = self.read() if self.path.exists() else {}
                known |= {key: _merged(known.get(key), result) for key, result in results.items()}
                entries = {key: dataclasses.asdict(result) for key, result in known.items()}
                caches.write_whole(self.path, json.dumps(entries, indent=1).encode())
        except (OSError, Timeout) as error:
            if self.is_user_file:
                raise errors.Fail(f"the tuning file {str(self.path)!r} cannot be written: {error}") from None

    @contextlib.contextmanager
    def crash_marker(self, key: str, candidate: str) -> Iterator[None]:
        """Leaves a marker file while a candidate runs, so that a later process can tell if it crashed."""
        marker = self.path.with_suffix(f".{uuid.uuid4().hex}{_MARKER}")
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(OSError):
                if not self.is_user_file:
                    undo.enter_context(caches.lock_for(marker))
                    undo.callback(_remove_marker, marker)
                    marker.write_text(json.dumps([key, candidate]), "utf-8")
            yield

    def reject_crashed(self) -> None:
        """Rejects each candidate whose marker was left by a dead process, as a free lock shows."""
        for marker in self.path.parent.glob(f"{self.path.stem}.*{_MARKER}"):
            with contextlib.suppress(OSError, Timeout), caches.lock_for(marker).acquire(0):
                with contextlib.suppress(OSError, *_MALFORMED):
                    key, candidate = map(str, json.loads(marker.read_bytes()))
                    self.update({key: TuningResult("", {}, {candidate: _CRASHED}, is_final=False)})
                _remove_marker(marker)


def _remove_marker(marker: Path) -> None:
    caches.discard(marker)
    caches.discard(Path(caches.lock_for(marker).lock_file))


def _merged(known: TuningResult | None, new: TuningResult) -> TuningResult:
    """Combines two results. An unfinished one adds its rejections, and never replaces a finished one."""
    if known is None or new.is_final:
        return new
    return dataclasses.replace(known if known.is_final else new, rejected={**known.rejected, **new.rejected})


def latest_results(target: CudaTarget) -> dict[str, TuningResult]:
    """Returns the newest cached results for the architecture and this build, without needing a GPU."""
    paths = (entry.path for entry in caches.TUNING.entries())
    latest = next((path for path in paths if path.name.startswith(f"{_file_prefix(target)}-all-")), None)
    return {} if latest is None else TuningStore(latest).read()


def machine_digest(target: CudaTarget, extra: Iterable[object] = ()) -> str:
    """Hashes the GPU model, the software versions and `extra`: all that a cached result depends on."""
    machine = (target.name, target.multiprocessors, software_versions(), build_digest(), *extra)
    return hashlib.sha256(repr(machine).encode()).hexdigest()[:16]


def _file_prefix(target: CudaTarget) -> str:
    return f"sm_{target.architecture}-{build_digest()[:16]}-{'tf32' if target.use_tf32 else 'fp32'}"


def _read_json_object(path: Path) -> dict[str, Any]:
    entries = json.loads(path.read_bytes())
    if not isinstance(entries, dict):
        raise ValueError("it must be a JSON object")
    return entries


def _parse_result(entry: Any) -> TuningResult:
    """Parses one entry of the file. A bare string is a candidate's name, as a person would write it."""
    if isinstance(entry, str):
        return TuningResult(entry)
    result = TuningResult(**entry)
    times = {str(name): float(time) for name, time in dict(result.microseconds).items()}
    rejected = {str(name): str(reason) for name, reason in dict(result.rejected).items()}
    return TuningResult(str(result.winner), times, rejected, bool(result.is_final))
