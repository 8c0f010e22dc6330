"""An OpenAI-compatible HTTP server for one language model, as an ASGI app. Needs the `serve` extra."""

from gpurt.extras import needing

with needing("serve", "the server"):
    from gpurt.serve.app import create_app
    from gpurt.serve.limits import ServerLimits

__all__ = ["ServerLimits", "create_app"]
