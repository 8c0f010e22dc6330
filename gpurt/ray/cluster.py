"""Joins a Ray cluster, or starts one for this process alone."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from unittest import mock

from gpurt.extras import needing
from gpurt.ray.errors import BatchError

# Ray runs any code that reaches its ports, and by default it opens them to the network with no password.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Makes a Ray that starts in this block listen on loopback, need a secret, and contact nobody."""
    with (
        mock.patch.dict(os.environ, _PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32)),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case it was imported before
        # With no dashboard, that server only asks the metadata addresses of three clouds which one this is.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connects to Ray for the block, or keeps the connection that the program has already."""
    with needing("ray", "batch inference"):
        import ray
        import ray.data

    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with private_ray() if address == "local" else contextlib.nullcontext():
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise BatchError(f"cannot reach Ray at {address!r}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()
