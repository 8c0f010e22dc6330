"""Plots how the CPU's times grow with the context and the batch: `python -m bench.curves FILE.svg`."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

import gpurt
from bench.decoding import InPlaceDecoder, blank_caches, open_session
from bench.turns import Run, time_turn
from gpurt.cli.bench.plots import Panel, draw
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer import SMOLLM2_135M
from gpurt.llm.writer.convert import convert
from gpurt.llm.writer.onnx_file import MODEL_FILE
from tests.support import import_onnxruntime, zoo

CONTEXTS, BATCHES, TOKENS = (64, 256, 1024, 2048), (1, 4, 16, 32), 128
_WARM_UP, _TURNS = 2, 15
_STEPS = _TURNS * (_WARM_UP + 1)

Point = tuple[int, Run, int]  # its x coordinate, what to time, and the number of items in that


def decode(runtime: ModuleType) -> Iterator[Point]:
    """Yields a decode step of SmolLM2 at each context length."""
    session = open_session(runtime, convert(ModelFiles(zoo.SMOLLM2), "float32", "cpu") / MODEL_FILE, "cpu")
    caches = blank_caches(SMOLLM2_135M, np.dtype(np.float32), capacity=CONTEXTS[-1] + _STEPS)
    decoder, past_length = InPlaceDecoder(runtime, session, caches, "cpu"), 0
    for context in CONTEXTS:
        decoder.feed(np.resize(zoo.PROMPT_IDS, (1, context - past_length)))
        yield context, functools.partial(decoder.feed, np.array([[1]])), 1
        past_length = context + _STEPS


def embed(runtime: ModuleType) -> Iterator[Point]:
    """Yields a run of MiniLM at each batch size."""
    session = open_session(runtime, zoo.minilm(), "cpu")
    for batch in BATCHES:
        ids = np.random.default_rng(0).integers(1000, 20000, (batch, TOKENS))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield batch, functools.partial(session.run, None, feeds), batch


def lines(workload: Callable[[ModuleType], Iterator[Point]]) -> dict[str, dict[int, float]]:
    """Returns each runtime's median milliseconds per item, by size."""
    runtimes = {"gpurt on numpy": gpurt, "onnxruntime": import_onnxruntime()}
    times: dict[str, dict[int, float]] = {name: {} for name in runtimes}
    for points in zip(*map(workload, runtimes.values()), strict=True):
        turns = [[time_turn(run, _WARM_UP) for _, run, _ in points] for _ in range(_TURNS)]
        for name, (x, _, items), seconds in zip(runtimes, points, np.median(turns, 0), strict=True):
            times[name][x] = 1000 * float(seconds) / items
    return times


if __name__ == "__main__":
    panels = [
        Panel(title, x_label, y_label, lines(workload))
        for title, x_label, y_label, workload in [
            ("SmolLM2 decode, float32", "tokens of context", "ms a token", decode),
            (f"MiniLM, {TOKENS} tokens", "batch", "ms a text", embed),
        ]
    ]
    print(*panels, sep="\n")
    draw(panels, Path(sys.argv[1]))
