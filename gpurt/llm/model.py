"""A loaded language model, and conversations with it."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import gpurt
from gpurt.llm.decoder import CPU, CUDA, BatchKvCache, Decoder
from gpurt.llm.errors import ContextLengthError, ModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.generation import Reply, ReplyBuilder, Stream, decode
from gpurt.llm.messages import Message, plain_messages
from gpurt.llm.packaging import PackagedDecoder
from gpurt.llm.settings import ReplyOptions, ReplySettings, require_count
from gpurt.llm.sources import GENAI_CONFIG, graph_files, graph_path, is_package
from gpurt.llm.tokenizer import Tokenizer

Prompt = str | Sequence[Message]
"""Text to continue as it stands, or chat messages to answer through the model's template."""

DEFAULT_CONTEXT_LENGTH = 4096  # 0.5 GB of cache for Llama-3.1-8B in float16, whose full 128K take 17 GB
_CAPACITY_STEP = 256  # few distinct capacities mean few plans, and keep BNHS rows aligned


class Model:
    """A language model, loaded once. Calls share nothing but the weights, so threads may share it.

    Args:
        source: A Hub name or a folder, holding a Llama, Qwen2 or Qwen3 checkpoint or the output of
            onnxruntime-genai's model builder; or the folder of a package that was built from one.
        precision: What a checkpoint is converted to: float32, float16, bfloat16 or int4. By default
            float16 on CUDA and float32 on the CPU.
        provider: "CUDAExecutionProvider" or "CPUExecutionProvider". By default CUDA if it works.
        context_length: The most tokens in a prompt and its reply together. By default 4,096, or the
            model's own limit if that is lower.
        value_layout: The value cache's layout. By default the one that the provider prefers.
        progress: Whether downloads and conversion show progress bars on standard error.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        precision: str | None = None,
        provider: str | None = None,
        context_length: int | None = None,
        value_layout: str | None = None,
        progress: bool = False,
    ) -> None:
        require_count("context_length", context_length, least=2)
        if value_layout not in (None, "BNSH", "BNHS"):
            raise ValueError(f"value_layout must be 'BNSH' or 'BNHS', not {value_layout!r}")
        asked, provider = provider, _working_provider(provider)
        files, package = ModelFiles(source, progress=progress), None
        if is_package(files):
            if precision is not None:
                raise ValueError(f"{files.name} is a package, so its precision cannot be chosen")
            package = PackagedDecoder(files.folder, [provider] if asked or provider == CPU else [CUDA, CPU])
            files, provider = package.files, package.provider
        graph = graph_files(files, precision, "cuda" if provider == CUDA else "cpu", progress)
        config = graph.config(GENAI_CONFIG)
        limit = config.section("model").get("context_length", int)
        self.context_length = context_length or min(limit, DEFAULT_CONTEXT_LENGTH)
        if self.context_length > limit:
            raise ValueError(f"context_length is {context_length}, but {source} takes at most {limit}")
        self._tokenizer = Tokenizer(files)
        self.value_layout = value_layout or _preferred_layout(provider)
        options = gpurt.SessionOptions()
        options.add_session_config_entry("session.gqa_value_layout", self.value_layout)
        options.add_session_config_entry("session.sampled_output", "logits")
        if package is None:
            session = gpurt.InferenceSession(graph_path(graph), options, providers=[provider])
        else:
            session = package.open_session(options)
        self._decoder = Decoder(session, config, self.value_layout)
        self.provider = self._decoder.provider

    @property
    def has_chat_template(self) -> bool:
        """Whether the model takes chat messages. A base model may only continue text."""
        return self._tokenizer.template is not None

    def stream(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Stream:
        """The reply to `prompt`, piece by piece.

        Args:
            max_tokens: The most tokens to generate. By default, until the model or the context ends it.
            stop: A string, or several, at which the reply ends. It is left out of the text.
            temperature: 0, the default, always takes the likeliest token.
            top_k: Draws only from so many of the likeliest tokens.
            top_p: Of those, draws only from the likeliest that together hold this much probability.
            seed: Makes the draws repeatable.
        """
        builder = self._start_reply(prompt, ReplySettings.from_options(options))
        return Stream(self._new_cache(1, builder.most_tokens), builder)

    def generate(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Reply:
        """The whole reply to `prompt`. The options are those of `stream`."""
        return self.stream(prompt, **options).finish()

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[ReplyOptions]) -> list[Reply]:
        """Replies to prompts of any lengths, decoded together. The options apply to each on its own."""
        if isinstance(prompts, str):
            raise ValueError("generate_batch takes a list of prompts, not one string")
        settings = ReplySettings.from_options(options)
        builders = [self._start_reply(prompt, settings) for prompt in prompts]
        if builders:
            cache = self._new_cache(len(builders), max(builder.most_tokens for builder in builders))
            for _ in decode(cache, builders):
                pass
        return [builder.reply for builder in builders]

    def conversation(self, messages: Iterable[Message] = ()) -> "Conversation":
        """A chat that starts from `messages`, such as a system message, and keeps its cache."""
        return Conversation(self, messages)

    def _start_reply(self, prompt: Prompt, settings: ReplySettings) -> ReplyBuilder:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
        if not tokens:
            raise ValueError("the prompt is empty once it is tokenized")
        if len(tokens) >= self.context_length:
            raise ContextLengthError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in a context of "
                f"{self.context_length}; shorten it or raise the context length"
            )
        if (highest := max(tokens)) >= self._decoder.vocab_size:
            raise ModelError(f"the tokenizer gave the id {highest}, which is beyond the model's vocabulary")
        return ReplyBuilder(tokens, isinstance(prompt, str), settings, tokenizer, self.context_length)

    def _new_cache(self, batch: int, tokens: int) -> BatchKvCache:
        return BatchKvCache(self._decoder, batch, capacity=tokens + -tokens % _CAPACITY_STEP)


class Conversation:
    """A chat in which each turn computes only the tokens that its cache does not hold yet."""

    def __init__(self, model: Model, messages: Iterable[Message] = ()) -> None:
        self._model = model
        self._cache = model._new_cache(1, model.context_length)
        self._history = plain_messages(messages)
        self._latest: Stream | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the chat so far, with as much of the latest reply as has been read."""
        latest = [{"role": "assistant", "content": self._latest.reply.text}] if self._latest else []
        return plain_messages(self._history) + latest

    def stream(self, text: str, **options: Unpack[ReplyOptions]) -> Stream:
        """Sends `text` as the user, and closes the last turn's stream. A refused turn changes nothing."""
        messages = [*self.messages, {"role": "user", "content": text}]
        builder = self._model._start_reply(messages, ReplySettings.from_options(options))
        if self._latest:
            self._latest.close()  # it must not write to the cache again
        self._history, self._latest = messages, Stream(self._cache, builder)
        return self._latest

    def generate(self, text: str, **options: Unpack[ReplyOptions]) -> Reply:
        return self.stream(text, **options).finish()


def _working_provider(provider: str | None) -> str:
    if provider not in (None, CPU, CUDA):
        raise ValueError(f"provider must be {CUDA!r} or {CPU!r}, not {provider!r}")
    if provider != CPU and CUDA in gpurt.get_available_providers():
        return CUDA
    if provider == CUDA:
        raise ValueError(f"{CUDA} is not available: `gpurt doctor` says why")
    return CPU


def _preferred_layout(provider: str) -> str:
    device = next(device for device in gpurt.get_ep_devices() if device.ep_name == provider)
    return device.ep_metadata.get("gqa_preferred_value_layout", "BNSH")
