"""`gpurt inspect`: says what a session does with a model, what costs most, and what to do about it."""

import argparse
from typing import Any

import gpurt
from gpurt.cli.error_messages import describe
from gpurt.cli.feeds import add_feed_arguments, make_feeds, showing_shapes
from gpurt.cli.inspect import details, screen
from gpurt.cli.inspect.estimates import estimate_run
from gpurt.cli.inspect.summary import summarize
from gpurt.cli.sessions import add_model_arguments, at_least, open_session, session_options
from gpurt.cli.terminal import CommandError, add_json_argument, print_json, print_status
from gpurt.options import DRY_RUN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Summarize a model and its plan, with what costs most and what to do about it."
    add_model_arguments(parser)
    add_feed_arguments(parser)
    add = parser.add_argument
    add("--arch", metavar="sm_NN", help="plan for such a GPU, with no need for one, and run nothing")
    add("--steps", action="store_true", help="also list every input, finding, step and declined fusion")
    add("--nodes", action="store_true", help="also list every node and its provider")
    add("--kernel", type=at_least(1), metavar="STEP", help="print that step's CUDA source alone")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    virtual = None if arguments.arch is None else gpurt.get_virtual_device(arguments.arch)
    session = open_session(arguments) if virtual is None else _open_dry_run(arguments, virtual)
    feeds, outputs, failure = _make_plans(session, arguments)
    report = details.make_report(session)
    if arguments.kernel:
        source = details.kernel_source(report, arguments.kernel)
        print_json({"source": source}) if arguments.json else print(source)
        return
    estimate = estimate_run(session, feeds, outputs, virtual)
    report["summary"] = summarize(estimate, failure, _has_sizes(arguments))
    if arguments.json:
        print_json(report)
        return
    print("\n".join(screen.summary_lines(arguments.model, report, is_whole=arguments.steps)))
    if arguments.steps or arguments.nodes:
        details.print_placements(report, arguments.nodes)
    if arguments.steps:
        details.print_plans(report)


def _has_sizes(arguments: argparse.Namespace) -> bool:
    return bool(arguments.input or arguments.dim or arguments.shape)


def _open_dry_run(arguments: argparse.Namespace, device: gpurt.OrtEpDevice) -> gpurt.InferenceSession:
    if arguments.provider not in (None, "cuda"):
        raise CommandError(f"--arch shows a CUDA plan, so leave out --provider {arguments.provider}")
    options = session_options(arguments, config={DRY_RUN: "1"})
    options.add_provider_for_devices([device], dict(arguments.option))
    return open_session(argparse.Namespace(**vars(arguments) | {"provider": None, "option": []}), options)


def _make_plans(
    session: gpurt.InferenceSession, arguments: argparse.Namespace
) -> tuple[dict[str, Any], list[Any], str | None]:
    """Runs the model once. Returns its feeds, its outputs, and any failure that still allows a report."""
    feeds: dict[str, Any] = {}
    try:
        feeds = make_feeds(session, arguments)
        with showing_shapes(feeds):
            return feeds, session.run(None, feeds), None
    except (CommandError, gpurt.InvalidArgument, gpurt.RuntimeException, gpurt.Fail) as error:
        reason = describe(error)
        if arguments.arch and session.explain().plans:  # the placeholders of their results may be to blame
            return feeds, [], reason
        are_inputs_to_blame = isinstance(error, CommandError | gpurt.InvalidArgument)
        if not are_inputs_to_blame or arguments.kernel or _has_sizes(arguments):
            raise
        print_status(f"gpurt: warning: there is no plan to show without --input or --dim: {reason}")
        return feeds, [], reason
