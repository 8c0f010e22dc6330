"""Runs a model that may raise an error or kill the process, and says how it failed."""

import argparse
import os
import pickle
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

import gpurt
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.piece_runner import on_the_cpu, opener
from gpurt.cli.error_messages import in_flag_terms
from gpurt.cli.model_files import SourceModel
from gpurt.cli.sessions import open_session

Result = TypeVar("Result")

# multiprocessing would run the calling script again.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.answer_parent()"


@dataclass(frozen=True)
class Failure:
    kind: str  # "error" or "crash"
    message: str

    def resembles(self, other: object) -> bool:
        """Whether both fail alike. Numbers, such as a step's or an address, differ between pieces."""
        return (
            isinstance(other, Failure)
            and len({re.sub(r"0x\w+|\d+", "", x.message) for x in (self, other)}) == 1
        )


def attempt(
    arguments: argparse.Namespace, source: SourceModel, edit: onnx.ModelProto | None, feeds: Values, runs: int
) -> Failure | None:
    """Opens and runs the model that the arguments name, or an edit of its source."""
    try:
        session = open_session(arguments) if edit is None else opener(arguments, source)(edit)
        for _ in range(runs):
            session.run(None, feeds)
    except Exception as error:  # a plugin may raise anything
        return Failure("error", in_flag_terms(f"{type(error).__name__}: {error}"))
    return None


def in_a_child(function: Callable[..., Result], *arguments: Any) -> Result | Failure:
    """Calls a function in a new process, whose death or broken CUDA context harms nothing here."""
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, *sys.path],
        input=pickle.dumps((function, arguments)),
        stdout=subprocess.PIPE,
        check=False,
    )
    if (status := child.returncode) or not child.stdout:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Failure("crash", f"the process died: {how}")
    result: Result = pickle.loads(child.stdout)
    return result


def answer_parent() -> None:
    """Makes the call that `in_a_child` sends. Whatever the call prints goes to standard error."""
    warnings.simplefilter("ignore")
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), answer)


def session_of_inputs(arguments: argparse.Namespace, source: SourceModel) -> gpurt.InferenceSession:
    """Returns a session with the model's inputs and none of its nodes, to make feeds for one that fails."""
    model = source.read()
    graph, names = model.graph, {each.name for each in model.graph.input}
    defaults = [each for each in graph.initializer if each.name in names]
    empty = onnx.helper.make_graph([], "inputs", graph.input, graph.input, defaults)
    stub = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=empty)
    session: gpurt.InferenceSession = opener(on_the_cpu(arguments), source)(stub)
    return session
