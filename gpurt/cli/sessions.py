"""How the commands that run a model open it, and the options that they share."""

import argparse
import importlib
import os
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import gpurt
from gpurt.cli.model_files import model_path
from gpurt.cli.plugins import add_plugin_argument, full_provider_name, load_plugins
from gpurt.cli.terminal import CPU, CUDA, CommandError

Value = TypeVar("Value")


def assignment(parse: Callable[[str], Value]) -> Callable[[str], tuple[str, Value]]:
    """An argparse type for NAME=VALUE."""

    def split(text: str) -> tuple[str, Value]:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
        return name, parse(value)

    return split


def at_least(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    """Returns an argparse type for a whole number within these bounds."""

    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is more than {most:,}")
        return int(text)

    return parse


_PAIRS: dict[str, Any] = {"action": "append", "default": [], "type": assignment(str), "metavar": "KEY=VALUE"}


def add_provider_arguments(parser: argparse._ActionsContainer, default: str = "cuda if it works") -> None:
    add_plugin_argument(parser)
    parser.add_argument("--provider", metavar="NAME", help=f"cuda, cpu or a plugin's (default: {default})")
    parser.add_argument("--option", **_PAIRS, help="a provider option, such as use_tf32=1; may be repeated")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=model_path, help="an ONNX file, a package or a model builder's folder")
    group = parser.add_argument_group("the session")
    add = group.add_argument
    add_provider_arguments(group)
    add("--config", **_PAIRS, help="a session config entry; may be repeated")
    add("--threads", type=at_least(1, most=4096), default=0, metavar="N", help="CPU threads for a session")


def session_options(
    arguments: argparse.Namespace, runtime: ModuleType = gpurt, config: Mapping[str, str] | None = None
) -> Any:
    """Builds `runtime`'s SessionOptions from the arguments, whose config entries override `config`."""
    options = runtime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    try:
        for key, value in {**(config or {}), **dict(arguments.config)}.items():
            options.add_session_config_entry(key, value)
    except RuntimeError as error:
        raise CommandError(str(error)) from None
    return options


def provider_list(arguments: argparse.Namespace) -> list[Any] | None:
    if arguments.provider == "cpu":
        if arguments.option:
            warnings.warn("the CPU provider has no options, so --option does nothing here", stacklevel=1)
        return [CPU]
    name = full_provider_name(arguments.provider or "cuda")
    return [(name, dict(arguments.option))] if arguments.provider or arguments.option else None


def open_session(
    arguments: argparse.Namespace, options: gpurt.SessionOptions | None = None, model: bytes | None = None
) -> gpurt.InferenceSession:
    """Opens the model that the arguments name, or `model` in its place."""
    load_plugins(arguments)  # this may be a child process
    providers = provider_list(arguments)
    require_provider(arguments)
    return gpurt.InferenceSession(model or arguments.model, options or session_options(arguments), providers)


def require_provider(arguments: argparse.Namespace) -> None:
    """Raises if the provider that `--provider` or `--option` asks for has no device here."""
    if arguments.provider == "cpu" or not (arguments.provider or arguments.option):
        return
    name = full_provider_name(arguments.provider or "cuda")
    if name not in gpurt.get_available_providers():
        why = why_no_cuda() if name == CUDA else "it found no device"
        flags = [flag for flag in ("provider", "option") if getattr(arguments, flag)]
        raise CommandError(
            f"{name} is not available: {why}. To do without it, leave out --{' and --'.join(flags)}"
        )


def why_no_cuda() -> str:
    """Returns why the first GPU is unusable, and the cure."""
    for device in gpurt.get_hardware_devices():
        if device.type == gpurt.OrtHardwareDeviceType.GPU:
            return str(gpurt.get_hardware_device_ep_incompatibility_details(CUDA, device)["notes"])
    return "no NVIDIA GPU was found (`gpurt doctor` says more)"


def main_provider(session: gpurt.InferenceSession) -> str:
    """Returns the session's first provider that runs any node."""
    busy = {placement.provider for placement in session.explain().placements}
    return next((name for name in session.get_providers() if name in busy), CPU)


def has_cuda_flag(session: gpurt.InferenceSession, option: str) -> bool:
    """Whether the session has a CUDA provider with this option, such as use_float16, turned on."""
    return session.get_provider_options().get(CUDA, {}).get(option, "0").lower() in ("1", "true")


def import_onnxruntime() -> ModuleType | None:
    """Returns the real onnxruntime, or None if it is absent or gpurt stands in for it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        module = importlib.import_module("onnxruntime")
    except ImportError:
        return None
    return None if module.InferenceSession is gpurt.InferenceSession else module
