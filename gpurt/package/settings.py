"""What a variant's `executor_info["ort"]` asks of a session."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpurt import errors
from gpurt.graph.files import WEIGHTS_FOLDER
from gpurt.graph.weightless_sources import CONTEXT_FILE, SOURCE_MODEL
from gpurt.options import ExecutionMode, GraphOptimizationLevel, SessionSettings
from gpurt.package import schema
from gpurt.package.errors import InvalidPackage
from gpurt.package.references import PathResolver
from gpurt.package.schema import Json, JsonLocation

_PATH_KEYS = (WEIGHTS_FOLDER, CONTEXT_FILE, SOURCE_MODEL)
# Loading a package never writes a file.
_FORBIDDEN_KEYS = {
    "session.enable_profiling",
    "session.optimized_model_filepath",
    "session.debug_layout_transformation",
    "session.collect_node_memory_stats_to_file",
    "session.compile_only",
    "ep.context_enable",
}
_KEYS = schema.ObjectSchema({"model_file": str, "session_options": dict, "provider_options": dict})


@dataclass(frozen=True)
class VariantSettings:
    """A variant's model file, and its session and provider options."""

    place: JsonLocation
    model_file: Path | None = None
    paths: Mapping[str, Path] = field(default_factory=dict)
    session_options: Mapping[str, str] = field(default_factory=dict)  # all but the paths
    provider_options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(
        cls, value: object, place: JsonLocation, resolver: PathResolver, directory: Path
    ) -> "VariantSettings":
        body = _KEYS.check(value, place, strict=False)
        options = _checked_options(body, place, "session_options")
        paths = {
            key: resolver.resolve(options.pop(key), place / "session_options" / key, directory)
            for key in _PATH_KEYS
            if key in options
        }
        model_file = None
        if "model_file" in body:
            model_file = resolver.resolve(body["model_file"], place / "model_file", directory)
        return cls(place, model_file, paths, options, _checked_options(body, place, "provider_options"))

    def apply(self, options: SessionSettings) -> None:
        """Sets the session options, some of which stand for fields."""
        for key, text in self.session_options.items():
            if key not in _FIELDS:
                options.config[key] = text
                continue
            name, convert = _FIELDS[key]
            try:
                setattr(options, name, convert(text))
            except ValueError as error:
                place = self.place / "session_options" / key
                raise errors.InvalidArgument(f"{place} must be {error}, not {text!r}") from None


def _checked_options(body: Json, place: JsonLocation, kind: str) -> dict[str, str]:
    options = dict(body.get(kind, {}))
    for key, value in options.items():
        schema.expect(value, str, place / kind / key)
        if key in _FORBIDDEN_KEYS:
            raise InvalidPackage(f"{place / kind / key} is forbidden, since loading a package writes no file")
    return options


def _parse_int32(text: str) -> int:
    if not (re.fullmatch(r"[-+]?[0-9]{1,10}", text) and -(2**31) <= int(text) < 2**31):
        raise ValueError("a 32-bit integer")
    return int(text)


def _one_of(**values: object) -> Callable[[str], object]:
    """Returns a parser that maps each of these names to its value."""

    def convert(text: str) -> object:
        if text not in values:
            raise ValueError(f"one of {', '.join(values)}")
        return values[text]

    return convert


_boolean = _one_of(**{"0": False, "1": True, "false": False, "true": True})
_level = _one_of(
    disable_all=GraphOptimizationLevel.ORT_DISABLE_ALL,
    enable_basic=GraphOptimizationLevel.ORT_ENABLE_BASIC,
    enable_extended=GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    enable_layout=GraphOptimizationLevel.ORT_ENABLE_LAYOUT,
    enable_all=GraphOptimizationLevel.ORT_ENABLE_ALL,
)
_CONVERTERS: dict[str, Callable[[str], object]] = {
    "intra_op_num_threads": _parse_int32,
    "inter_op_num_threads": _parse_int32,
    "log_severity_level": _parse_int32,
    "log_verbosity_level": _parse_int32,
    "enable_mem_pattern": _boolean,
    "enable_cpu_mem_arena": _boolean,
    "use_deterministic_compute": _boolean,
    "use_per_session_threads": _boolean,
    "graph_optimization_level": _level,
    "execution_mode": _one_of(sequential=ExecutionMode.ORT_SEQUENTIAL, parallel=ExecutionMode.ORT_PARALLEL),
}
_FIELDS = {f"session.{name}": (name, convert) for name, convert in _CONVERTERS.items()}
_FIELDS["session.log_id"] = ("logid", str)
