"""`gpurt tune`: checks and times every kernel candidate for a model, and caches the best."""

import argparse
import dataclasses
from collections import Counter

import gpurt
from gpurt.cli.feeds import add_feed_arguments, make_feeds, showing_shapes
from gpurt.cli.sessions import add_model_arguments, open_session, why_no_cuda
from gpurt.cli.terminal import CUDA, CommandError, add_json_argument, print_json, print_status, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Check and time every candidate at these inputs' sizes, for later sessions."
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument("--out", metavar="FILE", help="add the results to this tuning file, not to the cache")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.provider not in (None, "cuda"):
        raise CommandError("only the CUDA provider has kernels to tune; leave out --provider")
    if CUDA not in gpurt.get_available_providers():
        raise CommandError(
            f"{CUDA} is not available: {why_no_cuda()}. Tuning times kernels on a GPU: run it on a machine "
            "with one, with --out FILE, and bring that file to `gpurt compile --tuning-file FILE`"
        )
    arguments.option = [*arguments.option, ("tuning", "exhaustive")]  # the default list is shared
    if arguments.out:
        arguments.option.append(("tuning_file", arguments.out))
    session = open_session(arguments)
    feeds = make_feeds(session, arguments)
    with showing_shapes(feeds):
        session.run(None, feeds)
    plans = session.explain().plans
    choices = {choice.problem: choice for plan in plans for choice in plan.choices}
    uses = Counter(choice.problem for plan in plans for choice in plan.choices for _ in range(choice.uses))
    timed = [choice for choice in choices.values() if choice.microseconds]
    # The first time is the estimate's, or else that of the first candidate to pass its check.
    times = {
        each.problem: (next(iter(each.microseconds.values())), each.microseconds[each.chosen])
        for each in timed
    }
    before, after = (sum(uses[problem] * pair[side] for problem, pair in times.items()) for side in (0, 1))
    if arguments.json:
        problems = list(map(dataclasses.asdict, choices.values()))
        print_json({"problems": problems, "default_microseconds": before, "tuned_microseconds": after})
        return

    def row(label: str, count: str, default: float, tuned: float, best: str = "") -> list[str]:
        speed_up = f"{default / tuned:.2f}" if tuned else ""
        return [count, f"{default:,.1f}", f"{tuned:,.1f}", speed_up, best, label]

    timed.sort(key=lambda each: uses[each.problem] * (times[each.problem][1] - times[each.problem][0]))
    rows = [row(each.problem, str(uses[each.problem]), *times[each.problem], each.chosen) for each in timed]
    if rows:
        heading = ["uses", "default, µs", "tuned, µs", "speed-up", "best", "problem"]
        print_table([heading, *rows, row("in one run", "", before, after)])
    else:
        print("Nothing was timed: no kernel of this model has several candidates.")
    if untimed := [each for each in choices.values() if len(each.candidates) > 1 and not each.microseconds]:
        print_status(f"{len(untimed)} problems could not be timed, most likely for lack of GPU memory.")
