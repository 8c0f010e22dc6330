"""Text generation on gpurt's public API. Needs the `llm` extra.

>>> from gpurt.llm import Model
>>> model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> for piece in model.stream([{"role": "user", "content": "What is the capital of France?"}]):
...     print(piece, end="")
"""

from gpurt.extras import needing

with needing("llm", "text generation"):
    from gpurt.llm.conversation import Conversation
    from gpurt.llm.engine.engine import Engine, EngineStats
    from gpurt.llm.engine.request import Request, Update
    from gpurt.llm.errors import ContextLengthError, ModelError, UnsupportedModelError
    from gpurt.llm.model import Model
    from gpurt.llm.packaging import package_source
    from gpurt.llm.reply import Reply
    from gpurt.llm.sampler import TokenLogprobs
    from gpurt.llm.stream import Stream

__all__ = [
    "ContextLengthError", "Conversation", "Engine", "EngineStats", "Model", "ModelError", "Reply", "Request",
    "Stream", "TokenLogprobs", "UnsupportedModelError", "Update", "package_source",
]  # fmt: skip
