"""A loaded language model: its tokenizer, its engine, and the calls that generate with them."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

import gpurt
from gpurt.llm.conversation import Conversation
from gpurt.llm.engine.cache_sizing import CacheSizer
from gpurt.llm.engine.decoder import CPU, CUDA, DecoderSession
from gpurt.llm.engine.engine import Engine
from gpurt.llm.engine.paged_runner import BLOCK_SIZE, PagedRunner
from gpurt.llm.engine.request import Request
from gpurt.llm.engine.slot_runner import SlotRunner
from gpurt.llm.errors import ContextLengthError, ModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.long_rope import short_context
from gpurt.llm.messages import Message
from gpurt.llm.packaging import PackagedDecoder
from gpurt.llm.reply import Reply, ReplyBuilder
from gpurt.llm.sampler import SESSION_CONFIG
from gpurt.llm.settings import ReplyOptions, ReplySettings, require_count
from gpurt.llm.sources import GENAI_CONFIG, graph_files, graph_path, is_package
from gpurt.llm.stream import Stream, generate_all
from gpurt.llm.tokenizer import Tokenizer
from gpurt.wording import quoted

if TYPE_CHECKING:
    from gpurt.llm.grammar import GrammarCompiler

Prompt = str | Sequence[int] | Sequence[Message]
"""Text or token ids to continue as they stand, or chat messages to answer through the model's template."""

DEFAULT_CONTEXT_LENGTH = 4096  # 0.5 GB of cache for Llama-3.1-8B in float16, whose full 128K take 17 GB


class Model:
    """A language model, loaded once. Threads may share it, and their calls are batched together.

    Args:
        source: A Hub name or a folder, holding a Llama, Qwen2 or Qwen3 checkpoint or the output of
            onnxruntime-genai's model builder; or the folder of a package that was built from one.
        revision: The branch, tag or commit of a Hub model.
        precision: What a checkpoint is converted to: float32, float16, bfloat16 or int4. By default
            float16 on CUDA and float32 on the CPU.
        provider: "CUDAExecutionProvider", "CPUExecutionProvider" or a plugin's. By default CUDA if it works.
        provider_options: That provider's options.
        context_length: The most tokens in a prompt and its reply together. By default 4,096, or the
            model's own limit if that is lower.
        max_batch_size: The most requests in one step. Others wait their turn.
        kv_cache_bytes: A fixed size for the KV cache. By default it grows on demand.
        speculate: Whether to guess repeated text ahead, which is faster and gives the same reply.
        value_layout: Asks for a KV cache without pages, whose values have this layout.
        progress: Whether downloads and conversion show progress bars on standard error.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        precision: str | None = None,
        provider: str | None = None,
        provider_options: Mapping[str, Any] | None = None,
        context_length: int | None = None,
        max_batch_size: int = 64,
        kv_cache_bytes: int | None = None,
        speculate: bool = True,
        value_layout: str | None = None,
        progress: bool = False,
    ) -> None:
        require_count("context_length", context_length, least=2)
        require_count("max_batch_size", max_batch_size or 0, least=1)
        require_count("kv_cache_bytes", kv_cache_bytes, least=1)
        if value_layout not in (None, "BNSH", "BNHS"):
            raise ValueError(f"value_layout must be 'BNSH' or 'BNHS', not {value_layout!r}")
        asked, provider = provider, _working_provider(provider)
        files, package = ModelFiles(source, revision=revision, progress=progress), None
        if is_package(files):
            if precision is not None:
                raise ValueError(f"{files.name} is a package, so its precision cannot be chosen")
            package = PackagedDecoder(files.folder, [provider] if asked or provider == CPU else [CUDA, CPU])
            files, provider = package.files, package.provider
        graph = graph_files(files, precision, "cuda" if provider == CUDA else "cpu", progress)
        config = graph.config(GENAI_CONFIG)
        self._max_context_length = limit = config.section("model").get("context_length", int)
        self.context_length = context_length or min(limit, DEFAULT_CONTEXT_LENGTH)
        if self.context_length > limit:
            raise ValueError(f"context_length is {context_length}, but {source} takes at most {limit}")
        self.tokenizer = Tokenizer(files)
        self.value_layout = value_layout or _preferred_layout(provider)
        options = _session_options(self.value_layout, is_paged=value_layout is None)
        if package is None:
            session = gpurt.InferenceSession(graph_path(graph), options, [(provider, provider_options or {})])
        else:
            session = package.open_session(options, provider_options or {})
        self._decoder = decoder = DecoderSession(session, config, self.value_layout)
        self.provider = decoder.provider
        self._speculates = speculate
        runner_type = PagedRunner if decoder.is_paged else SlotRunner
        runner = runner_type(decoder, self.context_length, short_context(config))
        sizer = CacheSizer(runner, self.context_length, kv_cache_bytes, probe=self.prepare([0]))
        self.engine = Engine(runner, sizer, max_batch_size)

    @property
    def has_chat_template(self) -> bool:
        """Whether the model takes chat messages. A base model may only continue text."""
        return self.tokenizer.template is not None

    def stream(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Stream:
        """The reply to `prompt`, piece by piece.

        Args:
            max_tokens: The most tokens to generate. By default, until the model or the context ends it.
            stop: A string, or several, at which the reply ends. It is left out of the text.
            temperature: 0, the default, always takes the likeliest token.
            top_k: Draws only from so many of the likeliest tokens.
            top_p: Of those, draws only from the likeliest that together hold this much probability.
            seed: Makes the draws repeatable.

        docs/reference/generation.md has the others: penalties, log-probabilities, constraints and tools.
        """
        return Stream(self.engine, self.prepare(prompt, **options))

    def generate(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Reply:
        """The whole reply to `prompt`. The options are those of `stream`."""
        return self.stream(prompt, **options).finish()

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[ReplyOptions]) -> list[Reply]:
        """The `n` replies to each prompt in turn, decoded together. The options apply to each on its own."""
        if isinstance(prompts, str):
            raise ValueError("generate_batch takes a list of prompts, not one string")
        count = ReplySettings.from_options(options).n
        requests = []
        for prompt in prompts:
            first = self.prepare(prompt, **options)
            requests += [first, *map(first.fork, range(1, count))]
        return generate_all(self.engine, requests)

    def conversation(self, messages: Iterable[Message] = ()) -> Conversation:
        """A chat that starts from `messages`, such as a system message, and keeps its cache."""
        return Conversation(self.engine, self.prepare, messages)

    def prepare(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Request:
        """Checks and tokenizes a request for `engine.submit`, on the caller's thread."""
        settings = ReplySettings.from_options(options)
        tokens, continues = self._tokenize(prompt, settings)
        if not tokens:
            raise ValueError("the prompt is empty once it is tokenized")
        if len(tokens) >= self.context_length:
            cure, limit = "shorten it", self._max_context_length
            if len(tokens) < limit:
                cure += f" or raise the context length (context_length may be up to {limit})"
            raise ContextLengthError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in a context of "
                f"{self.context_length}; {cure}"
            )
        if (highest := max(tokens)) >= self._decoder.vocab_size:
            raise ModelError(f"the tokenizer gave the id {highest}, which is beyond the model's vocabulary")
        self._check_token_ids("logit_bias", settings.logit_bias or ())
        builder = ReplyBuilder(tokens, continues, settings, self.tokenizer, self.context_length)
        grammar = self._grammars.compile(settings) if settings.is_constrained else None
        return Request(builder, grammar, self._speculates)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character."""
        return self.tokenizer.token_bytes(token)

    def _tokenize(self, prompt: Any, settings: ReplySettings) -> tuple[list[int], bool]:
        """Returns the prompt's tokens, and whether the reply continues their text."""
        is_listed = isinstance(prompt, list | tuple) or (isinstance(prompt, np.ndarray) and prompt.ndim == 1)
        are_ids = is_listed and len(prompt) > 0 and isinstance(prompt[0], Integral)
        if not (are_ids or isinstance(prompt, str)):
            return self.tokenizer.encode_chat(prompt, settings.tools, settings.template_args), False
        if settings.tools or settings.template_args:
            raise ValueError("tools and template_args are for the chat template, so they need messages")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt), True
        self._check_token_ids("the prompt", prompt)
        return list(map(int, prompt)), True

    def _check_token_ids(self, what: str, tokens: Iterable[Any]) -> None:
        size = self._decoder.vocab_size
        for token in tokens:
            if not (isinstance(token, int | np.integer) and 0 <= token < size):
                raise ValueError(f"{what} holds {token!r}, but token ids are whole numbers below {size}")

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from gpurt.llm.grammar import GrammarCompiler  # most programs need not load llguidance

        return GrammarCompiler(self.tokenizer, self._decoder.vocab_size)


def _session_options(value_layout: str, is_paged: bool) -> gpurt.SessionOptions:
    config = {"session.gqa_value_layout": value_layout, **SESSION_CONFIG}
    if is_paged:
        config |= {"session.paged_kv_cache": str(BLOCK_SIZE), "session.paged_kv_cache_optional": "1"}
    options = gpurt.SessionOptions()
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    return options


def _working_provider(provider: str | None) -> str:
    if provider not in (None, *gpurt.get_all_providers()):
        raise ValueError(f"provider must be one of {quoted(gpurt.get_all_providers())}, not {provider!r}")
    if provider == CPU:
        return CPU
    available = gpurt.get_available_providers()
    if provider not in (None, *available):
        raise ValueError(f"{provider} is not available: `gpurt doctor` says why")
    return provider or available[0]


def _preferred_layout(provider: str) -> str:
    device = next(device for device in gpurt.get_ep_devices() if device.ep_name == provider)
    return device.ep_metadata.get("gqa_preferred_value_layout", "BNSH")
