"""`gpurt batch`: maps Parquet to Parquet on Ray."""

import argparse
import os
from pathlib import Path
from typing import Any

from gpurt.cli.sessions import add_model_arguments, assignment, at_least, provider_list, session_options
from gpurt.cli.terminal import CommandError, add_json_argument, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write each row of the input with the model's outputs, in order, using Ray."
    add_model_arguments(parser)
    add = parser.add_argument
    add("input", type=Path, help="a Parquet file, or a folder of them")
    add("output", type=Path, help="one file if it ends in .parquet, and otherwise a folder of parts")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add_json_argument(parser)
    add = parser.add_argument_group("the columns").add_argument
    pairs: dict[str, Any] = {"type": assignment(str), "action": "append", "default": []}
    add("--column", **pairs, metavar="INPUT=COLUMN", help="default: the column of the input's own name")
    add("--outputs", nargs="+", metavar="NAME", help="the model's outputs to write (default: all)")
    add("--keep", nargs="*", metavar="COLUMN", help="the input's columns to write (default: all)")
    add = parser.add_argument_group("the cluster").add_argument
    add("--address", help="a Ray cluster (default: RAY_ADDRESS, or a private Ray on this machine)")
    add("--workers", type=at_least(1), metavar="N", help="default: one for each GPU, or else each CPU")
    add("--batch-size", type=at_least(1), default=256, metavar="ROWS", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or it logs an error about every pool of actors
    from gpurt.ray import BatchError, map_parquet

    try:
        counts = map_parquet(
            arguments.model,
            arguments.input,
            arguments.output,
            sess_options=session_options(arguments),
            providers=provider_list(arguments),
            plugins=arguments.plugin,
            columns=dict(arguments.column),
            outputs=arguments.outputs,
            keep=arguments.keep,
            batch_size=arguments.batch_size,
            workers=arguments.workers,
            address=arguments.address,
            overwrite=arguments.overwrite,
            progress=not arguments.json,
        )
    except BatchError as error:
        raise CommandError(error) from None
    if arguments.json:
        print_json({"output": str(arguments.output), "rows": sum(counts.values()), "providers": counts})
    else:
        shares = ", ".join(f"{rows:,} rows on {provider}" for provider, rows in counts.items())
        print(printable(f"{arguments.output}: {shares}"))
