"""The provider options that trade float32 precision for speed. Each is a field of `CudaTarget`."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpurt import errors
from gpurt.backends.cuda import ops
from gpurt.backends.cuda.passes.float16 import Float16Converter
from gpurt.backends.cuda.target import CudaTarget
from gpurt.plan.plan import Plan

OPTIONS = ("use_tf32", "use_float16")
_SWITCH = {"0": False, "false": False, "1": True, "true": True}


def enabled_options(options: Mapping[str, str], compiled_with: Sequence[Collection[str]]) -> tuple[str, ...]:
    """Returns the precision options that are on. They must agree with those of any compiled payloads."""
    return tuple(name for name in OPTIONS if _is_on(name, options.get(name), compiled_with))


def with_options(target: CudaTarget, switched_on: Collection[str]) -> CudaTarget:
    return replace(target, use_tf32="use_tf32" in switched_on, use_float16="use_float16" in switched_on)


def plan_converter(target: CudaTarget) -> Callable[[Plan], Plan]:
    """Returns the function that converts a model's plans to float16, or the identity if that is off."""
    if not target.use_float16:
        return lambda plan: plan
    return Float16Converter(functools.partial(ops.declines_fused, target=target)).convert


def _is_on(name: str, given: str | None, compiled_with: Sequence[Collection[str]]) -> bool:
    """Reads one switch, which defaults to how the payloads were compiled and may not contradict them."""
    recorded = {name in each for each in compiled_with}
    if len(recorded) > 1:
        raise errors.Fail(f"only some of the model's payloads were compiled with {name}")
    if given is None:
        return any(recorded)
    if (is_on := _SWITCH.get(given.lower())) is None:
        raise errors.InvalidArgument(f"{name} must be '1' or '0', not {given!r}")
    if recorded - {is_on}:
        raise errors.Fail(
            f"{name} is {given!r}, but the model was compiled {'with' if any(recorded) else 'without'} it; "
            "leave the option out, or compile the source model again"
        )
    return is_on
