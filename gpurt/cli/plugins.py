"""`--plugin`, which loads custom operators and providers, and `--provider`, which may name one of those."""

import argparse
import contextlib
import sys

import gpurt
from gpurt.cli.terminal import CPU, CUDA
from gpurt.wording import did_you_mean, short_provider_name

BUILT_IN_PROVIDERS = {"cuda": CUDA, "cpu": CPU}


def add_plugin_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE|MODULE",
        help="Python code with custom operators or a provider; may be repeated",
    )


def load_plugins(arguments: argparse.Namespace) -> list[gpurt.LoadedPlugin]:
    """Loads the plugins that the arguments name, unless this process has them already."""
    with contextlib.redirect_stdout(sys.stderr):  # what they print is no part of a report
        return list(map(gpurt.load_plugin, getattr(arguments, "plugin", ())))


def resolve_provider(text: str) -> str:
    """Returns `cuda`, `cpu` or the full name of a plugin's provider, from its long or short name."""
    names = {short_provider_name(name): name for name in gpurt.get_all_providers()}
    short = short_provider_name(text)
    if short in names:
        return short if short in BUILT_IN_PROVIDERS else names[short]
    raise argparse.ArgumentTypeError(
        f"argument --provider: there is no provider {text!r}{did_you_mean(short, names)}; "
        f"choose from {', '.join(names)} (the first is for NVIDIA GPUs), or load another with --plugin"
    )


def full_provider_name(resolved: str) -> str:
    return BUILT_IN_PROVIDERS.get(resolved, resolved)
