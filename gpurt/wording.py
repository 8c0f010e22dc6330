"""Phrases that many error messages share."""

import difflib
from collections.abc import Iterable


def quoted(names: Iterable[object], most: int = 8) -> str:
    """Returns the first few names in quotes, and how many others there are."""
    listed = list(map(repr, names))
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def short_provider_name(provider: str) -> str:
    """Returns "cuda" for "CUDAExecutionProvider"."""
    return provider.lower().removesuffix("executionprovider")


def closest(name: object, known: Iterable[str], likeness: float = 0.7) -> str | None:
    """Returns the known name that `name` is most likely a misspelling of, if any."""
    by_lower_case = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=likeness)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """Returns " (did you mean 'x'?)" for a likely misspelling, or else nothing."""
    match = closest(name, known)
    return "" if match is None else f" (did you mean {match!r}?)"
