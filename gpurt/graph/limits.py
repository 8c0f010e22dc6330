"""Limits on the sizes that a file controls. Each is far above what exporters write."""

from gpurt import errors

MAX_NESTING = 24  # of subgraphs; protobuf itself parses about 31
MAX_CALL_DEPTH = 100  # of the functions that a model defines
MAX_INLINED_SIZE = 2**22  # the nodes that inlining makes, and their inputs and outputs
MAX_DENSIFIED_BYTES = 2**30  # of all sparse weights together
MAX_RANK = 32  # numpy has 64 axes, and an operator such as Tile works with two for each
MAX_TENSOR_BYTES = 2**38
MAX_SIZES_READ = 2**16  # from one input, such as Reshape's target or Split's lengths


class LimitExceeded(errors.Fail):
    pass


def check(what: str, amount: int, limit: int) -> None:
    """Raises `LimitExceeded` if `amount` is above `limit`."""
    if amount > limit:
        raise LimitExceeded(f"{what} is {amount:,}, and the limit is {limit:,}")
