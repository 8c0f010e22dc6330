"""Formats quantities, and fits names and tables to a screen's width."""

import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from gpurt.cli.terminal import printable

WIDTH = 100

_ELLIPSIS = "..."
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[kMGTP]?B|[mµ]?s)\b)")


def format_quantity(amount: float, unit: str = "") -> str:
    """Returns three digits with a decimal prefix, such as "1.25 GB"."""
    rounded = float(f"{amount:.3g}")
    power = min(sum(rounded >= 1000**each for each in range(1, 6)), 5)
    return f"{rounded / 1000**power:g}{' ' * bool(unit)}{('', *'kMGTP')[power]}{unit}"


def format_seconds(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    unit, scale = ("s", 1) if rounded >= 1 else ("ms", 1e3) if rounded >= 1e-3 else ("µs", 1e6)
    return f"{round(rounded * scale, 2):g} {unit}"


def format_share(share: float | None) -> str:
    return "" if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def commonest(names: Iterable[str], most: int = 3) -> str:
    """Returns the commonest names with their counts, such as "5 Add, 2 Mul and 4 more"."""
    counts = Counter(names)
    shown = counts.most_common(most)
    rest = counts.total() - sum(count for _, count in shown)
    return ", ".join(
        f"{count:,} {shorten(name, 30)}" for name, count in shown
    ) + f" and {rest:,} more" * bool(rest)


def columns_of(text: str) -> int:
    """Returns the terminal columns that printable text takes, where an East Asian character takes two."""
    return len(text) + sum(unicodedata.east_asian_width(each) in "WF" for each in text)


def shorten(text: str, width: int) -> str:
    """Makes `text` printable, and drops its middle if it is too wide, since names differ at both ends."""
    text = printable(text)
    if columns_of(text) <= width:
        return text
    kept = max(width - len(_ELLIPSIS), 0)
    while True:
        short = text[: kept // 2] + _ELLIPSIS + text[len(text) - (kept - kept // 2) :]
        if columns_of(short) <= width or not kept:
            return short
        kept -= 1


def wrap(text: str, first: str, most_lines: int) -> list[str]:
    """Wraps `text` after the prefix `first`, with later lines indented as far."""
    text = _BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", printable(text))
    width = WIDTH - min(columns_of(text) - len(text), WIDTH // 2)
    lines = textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=" " * len(first), max_lines=most_lines,
        placeholder=f" {_ELLIPSIS}", break_on_hyphens=False,
    )  # fmt: skip
    return [shorten(line.replace("\N{NO-BREAK SPACE}", " "), WIDTH) for line in lines]


def fit_table(rows: Sequence[Sequence[str]], numeric: Collection[int] = (), width: int = WIDTH) -> list[str]:
    """Aligns the rows, with the `numeric` columns to the right, and narrows the widest until they fit."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(columns_of, column)), width) for column in zip(*cells, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > width:
        widths[widths.index(max(widths))] -= 1

    def aligned(index: int, cell: str) -> str:
        cell = shorten(cell, widths[index])
        padding = " " * (widths[index] - columns_of(cell))
        return padding + cell if index in numeric else cell + padding

    return ["  ".join(aligned(*pair) for pair in enumerate(row)).rstrip() for row in cells]
