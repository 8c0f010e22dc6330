"""`gpurt generate`: answers one prompt with a language model."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from gpurt.cli.sessions import PROVIDERS, require_cuda
from gpurt.cli.terminal import PRECISIONS, CommandError, print_status, without_controls

if TYPE_CHECKING:
    from gpurt.llm import Model, Reply, Stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Answer a prompt. The reply goes to standard output, and all else to standard error."
    parser.add_argument(
        "model",
        help="a Hub name or folder: a Llama, Qwen2 or Qwen3 checkpoint, a builder's output or a package",
    )
    parser.add_argument("prompt", help="the user's message; - reads it from standard input")
    framing = parser.add_mutually_exclusive_group().add_argument
    framing("--system", metavar="TEXT", help="a system message")
    framing("--raw", action="store_true", help="continue the prompt as it stands, without the chat template")

    add = parser.add_argument_group("the reply").add_argument
    add("--max-tokens", type=int, metavar="N", help="the most tokens to generate (default: no limit)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest P of the probability")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")

    add = parser.add_argument_group("the model").add_argument
    add("--provider", choices=PROVIDERS, help="default: cuda if it works")
    add(
        "--precision",
        choices=PRECISIONS,
        help="what a checkpoint is converted to (default: float16 on cuda, float32 on cpu)",
    )
    add("--context-length", type=int, metavar="N", help="tokens for prompt and reply (default: up to 4096)")
    add("--value-layout", choices=("BNSH", "BNHS"), help="default: the provider's preference")


def run(arguments: argparse.Namespace) -> None:
    from gpurt.llm import Model, ModelError
    from gpurt.llm.settings import ReplyOptions, ReplySettings

    if arguments.provider == "cuda":
        require_cuda()
    options = ReplyOptions(
        max_tokens=arguments.max_tokens,
        stop=arguments.stop,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
    )
    try:
        ReplySettings(**options)  # a mistake should show before a download, not after
        text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
        if not text.strip():
            raise CommandError("the prompt is empty")
        model = Model(
            arguments.model,
            precision=arguments.precision,
            provider=PROVIDERS.get(arguments.provider),
            context_length=arguments.context_length,
            value_layout=arguments.value_layout,
            progress=True,
        )
        stream = model.stream(_build_prompt(model, text, arguments), **options)
        _print_stream(stream)
    except (ModelError, ValueError) as error:
        raise CommandError(error) from error
    if stream.reply.finish_reason == "context_full":
        print_status(f"The reply filled the context of {model.context_length} tokens; see --context-length.")
    print_status(_timing_summary(stream.reply, model.provider))


def _build_prompt(model: Model, text: str, arguments: argparse.Namespace) -> str | list[dict[str, str]]:
    if arguments.raw:
        return text
    if arguments.system is not None:
        return [{"role": "system", "content": arguments.system}, {"role": "user", "content": text}]
    if model.has_chat_template:
        return [{"role": "user", "content": text}]
    print_status("This model has no chat template, so it continues the prompt as it stands.")
    return text


def _print_stream(stream: Stream) -> None:
    on_terminal = sys.stdout.isatty()
    try:
        for piece in stream:
            print(without_controls(piece) if on_terminal else piece, end="", flush=True)
    finally:
        if stream.reply.tokens:
            print(flush=True)


def _timing_summary(reply: Reply, provider: str) -> str:
    speed = reply.tokens_per_second or 1 / reply.prompt_seconds
    return (
        f"prompt: {len(reply.prompt_tokens)} tokens in {reply.prompt_seconds:.2f} s; "
        f"reply: {len(reply.tokens)} tokens at {speed:.1f} tokens/s on {provider}"
    )
