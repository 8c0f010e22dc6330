"""Warm-up: captures the CUDA graphs of future runs, without launching anything."""

from gpurt.backends.cuda.driver import cublaslt
from gpurt.backends.cuda.driver.memory import using_device
from gpurt.backends.cuda.runtime.context import MAX_GRAPHS, ContextPool, ExecutionContext
from gpurt.backends.cuda.runtime.executable import CudaExecutable
from gpurt.runtime.warm_up import PlannedRuns, WarmUpIncomplete


def capture_ahead(runs: PlannedRuns, contexts: ContextPool, threads: int, device_id: int) -> None:
    """Captures each run's graph on `threads` contexts, and raises if some cannot be captured."""
    # A custom kernel must run once to show what it allocates, and a random draw takes a further input.
    plain = [each for each in runs if isinstance(each, CudaExecutable) and not each.has_custom_kernels]
    graphs = {
        each.graph_key((), symbol_values): (each, symbol_values)
        for each in plain
        for symbol_values in runs[each]
    }
    if len(graphs) > MAX_GRAPHS:
        raise WarmUpIncomplete(f"these sizes need {len(graphs)} graphs, and a session keeps {MAX_GRAPHS}")

    def capture(context: ExecutionContext) -> None:
        for executable in plain:  # first, since a growing arena drops its graphs
            executable.make_room(context)
        for executable, symbol_values in graphs.values():
            executable.capture(context, symbol_values)

    with using_device(device_id, "warming up"):
        if any(each.calls_library for each in plain):
            cublaslt.handle(device_id)
        contexts.lend_several(threads, capture)
    if len(plain) < len(runs):
        raise WarmUpIncomplete("only a run can capture custom kernels, random numbers or sequences")
