"""onnxruntime's functions that concern the whole process."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpurt import errors
from gpurt.api.devices import get_available_providers
from gpurt.api.value import OrtValue
from gpurt.ep.devices import OrtMemoryInfo
from gpurt.options import set_default_logger_severity
from gpurt.providers.memory import OrtSyncStream
from gpurt.version import __version__

# (severity, category, log id, code location, message)
LogCallback = Callable[[int, str, str, str, str], object]


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"gpurt {__version__} on numpy {np.__version__}"


def print_debug_info() -> None:
    print(f"{get_build_info()}, with {', '.join(get_available_providers())}. `gpurt doctor` says more.")


def has_collective_ops() -> bool:
    return False


def copy_tensors(
    src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: OrtSyncStream | None = None
) -> None:
    """Copies each source into its destination, and returns when the copies are complete."""
    if len(src) != len(dst):
        raise errors.InvalidArgument(f"there are {len(src)} sources and {len(dst)} destinations")
    if stream is not None:
        stream.synchronize()
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: LogCallback) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        severity, where = record.levelno // logging.DEBUG - 1, f"{record.filename}:{record.lineno}"
        try:
            self._callback(severity, "gpurt", record.name.partition(".")[2], where, record.getMessage())
        except Exception:
            self.handleError(record)


def set_default_logger_callback(callback: LogCallback | None, severity: int = 2) -> None:
    """Sends the records of the `gpurt` logger to `callback`. None removes it."""
    if not 0 <= severity <= 4:
        raise errors.InvalidArgument(f"a severity is from 0 to 4, not {severity}")
    if not (callback is None or callable(callback)):
        raise TypeError(f"the callback must be callable, not {callback!r}")
    logger = logging.getLogger("gpurt")
    logger.handlers = [each for each in logger.handlers if not isinstance(each, _CallbackHandler)]
    if callback is not None:
        logger.addHandler(_CallbackHandler(callback))
        set_default_logger_severity(severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: there is one level of verbose messages."""


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Does nothing: each session has its own threads."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing: CUDA's libraries are found when they are needed, and cuDNN is not used."""


class OrtArenaCfg:
    """onnxruntime's arena settings. They change nothing here: a plan lays out its own memory."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, settings: Mapping[str, int] | int, /, *rest: int) -> None:
        """Takes the settings by name, or the first four in order."""
        if not isinstance(settings, Mapping):
            names = (
                "max_mem",
                "arena_extend_strategy",
                "initial_chunk_size_bytes",
                "max_dead_bytes_per_chunk",
            )
            settings = dict(zip(names, (settings, *rest), strict=True))
        vars(self).update(settings)


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Does nothing: each session has its own memory."""


def create_and_register_allocator_v2(
    provider: str, memory_info: OrtMemoryInfo, options: Mapping[str, str], arena: OrtArenaCfg | None
) -> None:
    """Does nothing: each session has its own memory."""
