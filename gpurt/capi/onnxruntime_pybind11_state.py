"""Where onnxruntime keeps its exception classes."""

from gpurt.errors import *  # noqa: F403
