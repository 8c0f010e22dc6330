"""`gpurt cache`: shows and clears what gpurt keeps on disk."""

import argparse
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from gpurt.caches import CACHES, TUNING, cache_dir
from gpurt.cli.terminal import add_json_argument, print_json, print_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show or clear the caches. Clearing is safe while other processes use them."
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="default: show")
    parser.add_argument(
        "name",
        nargs="?",
        choices=[cache.name for cache in CACHES],
        help="default: all, though tuning is cleared only by name, since it takes a GPU to make again",
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    caches = [cache for cache in CACHES if arguments.name in (None, cache.name)]
    if arguments.action == "clear":
        for cache in caches:
            if arguments.name or cache is not TUNING:
                cache.clear()
    rows: list[dict[str, Any]] = []
    for cache in caches:
        sizes = [entry.nbytes for entry in cache.entries()]
        details = {"entries": len(sizes), "bytes": sum(sizes), "limit": cache.limit, "holds": cache.holds}
        rows.append({"name": cache.name, **details})
    if arguments.json:
        print_json({"folder": str(cache_dir()), "caches": rows})
        return
    print(printable(str(cache_dir())))
    cells = (
        [r["name"], str(r["entries"]), _bytes_text(r["bytes"]), _bytes_text(r["limit"]), r["holds"]]
        for r in rows
    )
    print_table([["cache", "entries", "size", "limit", "holds"], *cells])


def _bytes_text(nbytes: int) -> str:
    return f"{tqdm.format_sizeof(nbytes)}B" if nbytes else "0"
