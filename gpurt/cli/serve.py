"""`gpurt serve`: serves a language model over OpenAI's HTTP API."""

import argparse
import errno
import ipaddress
import os
import socket
import sys
import warnings

from gpurt.cli.error_messages import with_flags
from gpurt.cli.language_models import add_model_arguments, load_model
from gpurt.cli.terminal import CommandError, print_status
from gpurt.extras import needing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Serve a language model over OpenAI's HTTP API, until SIGTERM or Ctrl-C."
    add_model_arguments(parser)

    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="default: 8000; 0 picks a free one")
    add("--name", help="the model's name in the API (default: MODEL as given)")
    add("--api-key", metavar="KEY", help="the key that clients must send (default: $GPURT_API_KEY, or none)")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a host name to answer to with no key",
    )
    add("--max-pending", type=int, metavar="N", help="replies in progress before a 429 (default: 512)")
    add("--max-body-bytes", type=int, metavar="N", help="the largest request (default: 2 MiB)")
    add("--client-timeout", type=float, metavar="S", help="drop a client that stalls so long (default: 60)")
    add(
        "--shutdown-timeout",
        type=int,
        default=300,
        metavar="S",
        help="time to finish requests (default: 300)",
    )

    add = parser.add_argument_group("the engine").add_argument
    add("--max-batch-size", type=int, metavar="N", help="the most replies in one step (default: 64)")
    add("--kv-cache-bytes", type=int, metavar="N", help="the KV cache's size (default: from the free memory)")
    add("--no-speculate", dest="speculate", action="store_false", help="turn off prompt lookup")


def run(arguments: argparse.Namespace) -> None:
    with needing("serve", "the server"):
        import uvicorn

    from gpurt.llm import ModelError
    from gpurt.serve import ServerLimits, create_app

    def given(*names: str) -> dict[str, int]:
        return {name: value for name in names if (value := getattr(arguments, name)) is not None}

    api_key = os.environ.get("GPURT_API_KEY") if arguments.api_key is None else arguments.api_key
    if api_key == "":
        raise CommandError("the API key is empty")
    name = arguments.name or arguments.model
    # A taken port should show before the model loads, and clients be refused until it has.
    with _bound_socket(arguments.host, arguments.port) as listener:
        try:
            limits = ServerLimits(**given("max_pending", "max_body_bytes", "client_timeout"))
            model = load_model(arguments, **given("max_batch_size", "kv_cache_bytes", "speculate"))
            hosts = [arguments.host, *arguments.allow_host]
            app = create_app(model, name, api_key=api_key, allowed_hosts=hosts, limits=limits)
        except (ModelError, ValueError) as error:
            raise CommandError(with_flags(error, arguments)) from error
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warnings.warn("there is no API key, so anyone who reaches this port can use it", stacklevel=1)
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_level="warning",
            timeout_keep_alive=75,  # longer than clients keep idle connections, so that they close them first
            timeout_graceful_shutdown=arguments.shutdown_timeout,
        )
        # A step gives up the GIL many times, and by default a busy thread then keeps it for 5 ms each time.
        sys.setswitchinterval(0.0002)
        listener.listen(config.backlog)
        host = f"[{address}]" if listener.family == socket.AF_INET6 else address
        print_status(f"Serving {name} on {model.provider} at http://{host}:{port}/v1")
        uvicorn.Server(config).run([listener])


def _bound_socket(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise CommandError(f"the port must be from 0 to 65535, not {port}")
    try:
        # asyncio turns Nagle's algorithm off only if the socket names its protocol, as this one does.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        cure = (
            "another --port, where 0 picks a free one" if is_port else "a --host of this machine, or 0.0.0.0"
        )
        raise CommandError(f"cannot listen on {host}:{port}: {error.strerror}; give {cure}") from error
    return listener
