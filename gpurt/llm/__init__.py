"""Text generation on gpurt's public API. Needs the `llm` extra.

>>> from gpurt.llm import Model
>>> model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> for piece in model.stream([{"role": "user", "content": "What is the capital of France?"}]):
...     print(piece, end="")
"""

from gpurt.extras import needing

with needing("llm", "text generation"):
    from gpurt.llm.errors import ContextLengthError, ModelError, UnsupportedModelError
    from gpurt.llm.generation import Reply, Stream
    from gpurt.llm.model import Conversation, Model
    from gpurt.llm.packaging import package_source

__all__ = [
    "ContextLengthError", "Conversation", "Model", "ModelError", "Reply", "Stream", "UnsupportedModelError",
    "package_source",
]  # fmt: skip
