"""Runs a model that may raise an error or kill the process, and says how it failed."""

import argparse
import multiprocessing
import re
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import onnx

import gpurt
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.piece_runner import on_the_cpu, opener
from gpurt.cli.model_files import SourceModel
from gpurt.cli.sessions import open_session
from gpurt.cli.terminal import one_line

Result = TypeVar("Result")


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
        return Failure("error", one_line(f"{type(error).__name__}: {error}"))
    return None


def in_a_child(function: Callable[..., Result], *arguments: Any) -> Result | Failure:
    """Calls a function in a new process, whose death or broken CUDA context harms nothing here."""
    context = multiprocessing.get_context("forkserver")  # which imports once, and never starts CUDA
    context.set_forkserver_preload([__name__])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(sender, function, *arguments))
    with receiver:
        with sender:
            child.start()
        try:
            result: Result = receiver.recv()
        except EOFError:
            child.join()
            status = child.exitcode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Failure("crash", f"the process died: {how}")
        finally:
            child.kill()
            child.join()
    return result


def session_of_inputs(arguments: argparse.Namespace, source: SourceModel) -> gpurt.InferenceSession:
    """Returns a session with the model's inputs and none of its nodes, to make feeds for one that fails."""
    model = source.read()
    graph, names = model.graph, {each.name for each in model.graph.input}
    defaults = [each for each in graph.initializer if each.name in names]
    empty = onnx.helper.make_graph([], "inputs", graph.input, graph.input, defaults)
    stub = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=empty)
    session: gpurt.InferenceSession = opener(on_the_cpu(arguments), source)(stub)
    return session


def _send_result(sender: Connection, function: Callable[..., object], *arguments: Any) -> None:
    warnings.simplefilter("ignore")
    sender.send(function(*arguments))
