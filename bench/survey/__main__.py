"""Prints the survey as a table: `python -m bench.survey [MODEL...] [--measure WHAT...]`.

It needs the `test` and `oracles` extras. Models are exported once, into the tests' cache.
"""

import argparse
import functools

from bench.survey import diffusion, from_transformers, measure, recommenders
from bench.survey.export import export
from tests.support import zoo

RECIPES = from_transformers.RECIPES | diffusion.RECIPES | recommenders.RECIPES
MEASURES = {"cpu": measure.cpu_times, "plans": measure.cuda_plans, "cuda": measure.cuda_error}


def main():
    parser = argparse.ArgumentParser("python -m bench.survey", description="Surveys exported models.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(RECIPES)}")
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=["cpu", "plans"])
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(RECIPES):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    for index, name in enumerate(arguments.models or RECIPES):
        folder = zoo.built_once(f"survey-{name}", functools.partial(export, RECIPES[name]))
        row = {"Model": name}
        for what in arguments.measure:
            row |= MEASURES[what](folder)
        if index == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
