"""Progress bars for the long steps, on standard error if that is a terminal."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm  # type: ignore[import-untyped]

from gpurt.package.assets import Advance

_QUIET_SECONDS = 0.5  # a step that ends sooner shows no bar


@contextmanager
def counting_bytes(title: str, total: int | None, shown: bool) -> Iterator[Advance]:
    """Shows a progress bar in bytes, and yields the function that advances it."""
    options = {"unit": "B", "unit_scale": True, "delay": _QUIET_SECONDS, "leave": False}
    with tqdm(desc=title, total=total, disable=_is_hidden(shown), **options) as bar:
        yield bar.update


@contextmanager
def step(title: str, shown: bool) -> Iterator[None]:
    """Shows the elapsed time of work whose length is not known. A log gets only its title."""
    if shown and not sys.stderr.isatty():
        print(f"{title}...", file=sys.stderr)
    done = threading.Event()

    def tick() -> None:
        while not done.wait(1):
            bar.refresh()

    clock = threading.Thread(target=tick, daemon=True)
    with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False, disable=_is_hidden(shown)) as bar:
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()


def _is_hidden(shown: bool) -> bool | None:
    return None if shown else True  # with None, tqdm draws only on a terminal
