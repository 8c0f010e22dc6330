"""The settings of a session and of a run, under onnxruntime's names."""

import enum
import logging
import operator
import random
import secrets
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from numpy.typing import NDArray

from gpurt import errors

COMPILE_ONLY = "session.compile_only"
DRY_RUN = "session.dry_run"
WEIGHTLESS_MODE, WEIGHTLESS_SWITCH = "ep.enable_weightless_mode", "ep.enable_weightless"

_SAVE_FORMAT = "session.save_model_format"
_MAX_KEY_LENGTH = 1024
_MAX_VALUE_LENGTH = 8192
_WARNING_SEVERITY = 2
_default_severity = _WARNING_SEVERITY
_seeds: random.Random | None = None

# The config entries that ask for other results or files than gpurt would give, with their harmless values.
_UNSUPPORTED = {
    "session.load_model_format": ("", "ONNX"),
    _SAVE_FORMAT: ("", "ONNX"),
    "session.moe.offload.min_expert_weight": ("", "0", "0.0"),
    "session.moe.offload.tail_substitution_threshold": ("", "0", "0.0"),
    "session.moe.offload.skip_tail_cold_only": ("", "0"),
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class WeightlessMode(enum.IntEnum):
    """Which weights a payload leaves out."""

    NONE = 0
    EXTERNAL_ONLY = 1
    ALL = 2

    @classmethod
    def in_config(cls, config: Mapping[str, str]) -> "WeightlessMode":
        """Parses the `ep.enable_weightless_mode` entry."""
        text = config.get(WEIGHTLESS_MODE, "0")
        if text not in ("0", "1", "2"):
            raise errors.InvalidArgument(f"{WEIGHTLESS_MODE} must be '0', '1' or '2', not {text!r}")
        return cls(int(text))

    @classmethod
    def in_effect(cls, config: Mapping[str, str]) -> "WeightlessMode":
        """Returns the mode that applies. The older on/off switch leaves out every weight."""
        return cls.in_config(config) or (cls.ALL if config.get(WEIGHTLESS_SWITCH) == "1" else cls.NONE)


def set_default_logger_severity(severity: int) -> None:
    """Sets the log level of sessions that set none. Above 2, they give no warnings about models."""
    global _default_severity
    _default_severity = severity


def set_seed(seed: int) -> None:
    """Seeds the random operators that have no `seed` attribute, as they are planned."""
    global _seeds
    _seeds = random.Random(seed)


def next_seed() -> int:
    return secrets.randbits(64) if _seeds is None else _seeds.getrandbits(64)


@dataclass(slots=True, eq=False)
class _CommonOptions:
    """The log settings and config entries that session options and run options share."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"a config key and its value must be strings, not {key!r} and {value!r}")
        if not 0 < len(key) <= _MAX_KEY_LENGTH:
            raise RuntimeError(f"a config key must have 1 to {_MAX_KEY_LENGTH} characters")
        if len(value) > _MAX_VALUE_LENGTH:
            raise RuntimeError(f"a config value must have at most {_MAX_VALUE_LENGTH} characters")
        if self.config.get(key, value) != value:
            self.warn(f"the config entry {key!r} is replaced")
        self.config[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self.config:
            raise RuntimeError(f"there is no config entry {key!r}")
        return self.config[key]

    def warn(self, message: str) -> None:
        if self._severity <= _WARNING_SEVERITY:
            warnings.warn(message, stacklevel=2)

    def make_logger(self) -> logging.Logger:
        """Returns a new logger at this severity, which propagates to the one named `gpurt`."""
        logger = logging.Logger(f"gpurt.{self.logid or 'session'}", logging.DEBUG * (self._severity + 1))
        logger.parent = logging.getLogger("gpurt")
        return logger

    @property
    def _severity(self) -> int:
        """The effective log severity, from 0 (verbose) to 4 (fatal)."""
        return _default_severity if self.log_severity_level < 0 else self.log_severity_level


@dataclass(slots=True, eq=False)
class SessionSettings(_CommonOptions):
    """The part of `SessionOptions` that needs no knowledge of providers."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    free_dimensions: dict[str, int] = field(default_factory=dict)
    denoted_dimensions: dict[str, int] = field(default_factory=dict)  # by denotation, in lower case
    initializers: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    external_initializers: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    external_files: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)  # as bytes
    intra_op_num_threads: int = 0
    use_deterministic_compute: bool = False  # no kernel is chosen by timing

    # These tune onnxruntime's own machinery. They are accepted, and change nothing here.
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._get_entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = _checked_size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.denoted_dimensions[denotation.lower()] = _checked_size(size)

    def refuse_unsupported(self) -> None:
        for key, harmless in _UNSUPPORTED.items():
            if self.config.get(key, "") not in harmless:
                raise errors.NotImplemented(f"gpurt does not support {key}={self.config[key]!r}")
        if str(self.optimized_model_filepath).endswith(".ort") and not self.config.get(_SAVE_FORMAT):
            raise errors.NotImplemented("gpurt saves models as .onnx, and not in the .ort format")


def _checked_size(size: int) -> int:
    if operator.index(size) < 0:
        raise errors.InvalidArgument(f"a dimension cannot be {size}")
    return int(size)


@dataclass(slots=True, eq=False)
class RunOptions(_CommonOptions):
    terminate: bool = False  # refuses runs that have not started
    only_execute_path_to_fetches: bool = False  # gpurt always does
    # Called after each CUDA graph launch and before the wait for it, to overlap host work with the device's.
    on_launch: Callable[[], object] | None = None

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._get_entry(key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise errors.NotImplemented("gpurt has no LoRA adapters; feed their weights as inputs instead")
