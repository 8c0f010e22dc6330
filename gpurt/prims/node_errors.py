"""Turns an exception from tracing or running a node into a gpurt error that names the node."""

from gpurt import errors
from gpurt.graph.limits import LimitExceeded

_REFUSALS = (errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented, LimitExceeded)
# The rest are what Python and numpy raise.
NODE_ERRORS = (*_REFUSALS, MemoryError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def error_for_node(origin: str, fault: Exception) -> Exception:
    """Returns the error to raise for `fault`, naming the node. Only an unforeseen one keeps a traceback."""
    if isinstance(fault, _REFUSALS):
        error: Exception = type(fault)(f"{origin}: {fault}")
    elif isinstance(fault, MemoryError):
        error = errors.Fail(f"{origin}: out of host memory: {fault}".removesuffix(": "))
    else:
        error = errors.RuntimeException(f"{origin}: {fault}")
    error.__cause__ = fault if isinstance(error, errors.RuntimeException) else None
    return error
