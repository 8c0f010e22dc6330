"""Makes the bug report for a model that raises an error or kills the process."""

import argparse
import contextlib

import onnx

import gpurt
from gpurt.cli.check.against_runtime import SECOND_SIZE
from gpurt.cli.check.bug_report import BugReport, Excerpt
from gpurt.cli.check.failures import Failure, attempt, in_a_child, session_of_inputs
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.piece_runner import RUN_ERRORS, Opener, PieceRunner, changed, opener
from gpurt.cli.check.reduce_difference import runs_to_replay, with_provider
from gpurt.cli.check.reducer import Reducer
from gpurt.cli.check.reference import ReferenceRuntime
from gpurt.cli.feeds import make_feeds, shapes_of
from gpurt.cli.model_files import SourceModel, source_model_for
from gpurt.cli.plugins import full_provider_name
from gpurt.cli.sessions import require_provider
from gpurt.cli.terminal import CPU, CUDA, CommandError


class FailureSearch:
    """Finds out whether a model fails, and reduces it if it does."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        require_provider(arguments)
        default = CUDA if CUDA in gpurt.get_available_providers() else CPU
        self.provider = full_provider_name(arguments.provider or default)
        against = arguments.against if isinstance(arguments.against, str) else None
        self._arguments = changed(with_provider(arguments, self.provider), against=against)
        self.model = source_model_for(arguments.model, [self.provider, CPU])
        self._is_isolated = False  # whether each attempt needs a process of its own
        self.failure, self._feeds = self._first_failure()

    def reduce(self) -> BugReport:
        def fails_alike(piece: onnx.ModelProto, feeds: Values) -> bool:
            return self._fails_alike(self._arguments, piece, feeds, runs_to_replay(self.provider))

        references = _references(self._arguments, self.model, self.provider)
        runtimes = [*references, opener(self._arguments, self.model)]
        reducer = Reducer(self.model.read(), self._feeds, fails_alike, runtimes)
        reducer.reduce()
        piece, feeds = reducer.graph.model, reducer.feeds
        subcommand = "run" if self._fails_alike(self._arguments, piece, feeds, runs=1) else "check"
        return BugReport(
            subcommand, self._arguments, Excerpt(piece, self.model), feeds, self._expected(piece, feeds)
        )

    def recurs(self, arguments: argparse.Namespace) -> bool:
        """Whether the model and the inputs that these arguments name fail in the same way."""
        feeds = make_feeds(session_of_inputs(arguments, SourceModel(arguments.model)), arguments)
        return self._fails_alike(arguments, None, feeds, runs_to_replay(self.provider))

    def _first_failure(self) -> tuple[Failure | None, Values]:
        session = session_of_inputs(self._arguments, self.model)
        small, large = (make_feeds(session, self._arguments, size) for size in (1, SECOND_SIZE))
        session.run(None, small)  # inputs that the model's declarations refuse are no fault to report
        for feeds in [small] if shapes_of(large) == shapes_of(small) else [small, large]:
            call = self._arguments, self.model, None, feeds, runs_to_replay(self.provider)
            failure = in_a_child(attempt, *call)
            # An error on a GPU can leave CUDA unusable in its process.
            self._is_isolated = failure is not None and (failure.kind == "crash" or self.provider == CUDA)
            if not self._is_isolated:
                failure = attempt(*call)
            # A model is free to refuse the larger sizes, which are a guess.
            if failure and (
                feeds is small or failure.kind == "crash" or self._expected(self.model.read(), feeds)
            ):
                return failure, feeds
        return None, small

    def _fails_alike(
        self, arguments: argparse.Namespace, piece: onnx.ModelProto | None, feeds: Values, runs: int
    ) -> bool:
        call = arguments, self.model, piece, feeds, runs
        found = in_a_child(attempt, *call) if self._is_isolated else attempt(*call)
        return found is not None and found.resembles(self.failure)

    def _expected(self, piece: onnx.ModelProto, feeds: Values) -> Values:
        """Returns the reference's outputs, or none if it fails too."""
        call = self._arguments, self.model, self.provider, piece, feeds
        found = in_a_child(_reference_outputs, *call) if self._is_isolated else _reference_outputs(*call)
        return {} if isinstance(found, Failure) else found


def _references(arguments: argparse.Namespace, model: SourceModel, provider: str) -> list[Opener]:
    """Returns the reference runtimes that there are here, the best first."""
    found: list[Opener] = []
    for name in [arguments.against] if arguments.against else ["onnxruntime", "numpy"]:
        with contextlib.suppress(CommandError):
            found.append(ReferenceRuntime(arguments, model, provider, name).open)
    return found


def _reference_outputs(
    arguments: argparse.Namespace, model: SourceModel, provider: str, piece: onnx.ModelProto, feeds: Values
) -> Values:
    for open_model in _references(arguments, model, provider):
        with contextlib.suppress(*RUN_ERRORS, CommandError):
            runner = PieceRunner(piece, feeds, open_model)
            return runner.evaluate(runner.graph.outputs, feeds)
    return {}
