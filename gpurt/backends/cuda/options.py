"""Parses the CUDA provider's options, which are spelled as in onnxruntime where it has them."""

import math
import re
import warnings
from collections.abc import Mapping

from gpurt import errors
from gpurt.wording import did_you_mean

_MEMORY_LIMITS = ("gpu_mem_limit", "gpu_device_mem_limit")  # the second is that of onnxruntime's CUDA plugin
_OWN = (
    *("device_id", *_MEMORY_LIMITS, "has_user_compute_stream", "user_compute_stream"),
    *("use_tf32", "use_float16", "tuning", "tuning_file"),
)
# These tune onnxruntime's own machinery, and change nothing here.
_IGNORED = re.compile(
    r"(arena|cudnn|external_data_loader|gpu_external|prefer_nhwc|tunable_op).*|default_memory_arena_cfg|"
    "do_copy_in_default_stream|enable_(cuda_graph|cudnn|skip_layer_norm_strict_mode)|fuse_conv_bias|"
    "min_num_runs_before_cuda_graph_capture|sdpa_kernel|use_ep_level_unified_stream"
)
_UNSIGNED = re.compile(r"0x[0-9a-f]{1,16}|[0-9]{1,20}", re.IGNORECASE)


def warn_of_unknown(options: Mapping[str, str]) -> None:
    for name in options:
        if name not in _OWN and not _IGNORED.fullmatch(name):
            hint = did_you_mean(name, _OWN) or f". gpurt has {', '.join(_OWN)}"
            warnings.warn(f"the CUDA option {name!r} is unknown, and changes nothing{hint}", stacklevel=2)


def memory_limit(options: Mapping[str, str]) -> float:
    """Returns `gpu_mem_limit` in bytes, or infinity if it is unset or 0."""
    return min(
        _parse_unsigned(options, name, "a number of bytes", 1 << 64) or math.inf for name in _MEMORY_LIMITS
    )


def user_stream(options: Mapping[str, str]) -> int:
    """Returns the handle in `user_compute_stream`, or 0. `has_user_compute_stream` need not be set."""
    handle = _parse_unsigned(options, "user_compute_stream", "a stream's address", 1 << 63)
    if handle is None and options.get("has_user_compute_stream", "0").lower() not in ("0", "false"):
        raise errors.InvalidArgument("has_user_compute_stream is set, but no user_compute_stream is given")
    return handle or 0


def _parse_unsigned(options: Mapping[str, str], name: str, meaning: str, bound: int) -> int | None:
    """Parses an option as a decimal or `0x` integer below `bound`. Returns None if it is unset."""
    if (text := options.get(name)) is None:
        return None
    if _UNSIGNED.fullmatch(text) and (value := int(text, 16 if "x" in text.lower() else 10)) < bound:
        return value
    raise errors.InvalidArgument(f"{name} must be {meaning}, not {text!r}")
