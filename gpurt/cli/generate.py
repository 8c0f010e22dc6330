"""`gpurt generate`: answers one prompt with a language model, or chats in the terminal."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpurt.cli.error_messages import with_flags
from gpurt.cli.language_models import add_model_arguments, load_model
from gpurt.cli.terminal import (
    CommandError,
    add_json_argument,
    one_line,
    print_json,
    print_status,
    without_controls,
)

if TYPE_CHECKING:
    from gpurt.llm import Model, Reply, Stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Answer a prompt, or chat. Only the replies go to standard output."
    add_model_arguments(parser)
    prompt = parser.add_argument(
        "prompt", metavar="[prompt]", help="the user's message, or - for standard input; omit it to chat"
    )
    prompt.required = False  # with nargs="?", argparse would not find a prompt that follows an option
    framing = parser.add_mutually_exclusive_group().add_argument
    framing("--system", metavar="TEXT", help="a system message")
    framing("--raw", action="store_true", help="continue the prompt as it stands, without the chat template")
    parser.add_argument("--no-speculate", action="store_true", help="do not guess repeated text ahead")
    add_json_argument(parser)

    # Each is stored under the name of its reply option, and only if it is given.
    add = parser.add_argument_group("the reply", argument_default=argparse.SUPPRESS).add_argument
    add("--max-tokens", type=int, metavar="N", help="the most tokens to generate (default: no limit)")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on after an end-of-sequence token")
    add("--temperature", type=float, metavar="T", help="0, the default, is greedy")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest P of the probability")
    add("--min-p", type=float, metavar="P", help="drop tokens less than P times as likely as the best")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, discourage the tokens seen so far")
    add("--presence-penalty", type=float, metavar="X", help="lower the logit of each token in the reply")
    add("--frequency-penalty", type=float, metavar="X", help="lower it for each time that it appears")
    add("--logit-bias", type=_logit_bias, metavar="JSON", help="add to logits, as in '{\"198\": -5}'")
    add("--template-args", type=_json, metavar="JSON", help="such as '{\"enable_thinking\": false}'")
    add("--json-schema", type=_json, metavar="JSON", help="write JSON of this schema, or of that in @FILE")
    add("--regex", metavar="PATTERN", help="write text that matches this regular expression")
    add(
        "--choice",
        action="append",
        dest="choices",
        metavar="TEXT",
        help="write one of these; may be repeated",
    )
    add("--grammar", type=_text, metavar="LARK", help="write text of this Lark grammar, or of that in @FILE")


def run(arguments: argparse.Namespace) -> None:
    from gpurt.llm import ModelError
    from gpurt.llm.settings import ReplyOptions, ReplySettings

    options = {name: value for name, value in vars(arguments).items() if name in ReplyOptions.__annotations__}
    try:
        ReplySettings(**options)  # a mistake should show before a download, not after
        text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
        if text is None and (arguments.raw or arguments.json):
            raise CommandError(f"--{'raw' if arguments.raw else 'json'} needs a prompt")
        if text is not None and not text.strip():
            raise CommandError("the prompt is empty")
        model = load_model(arguments, speculate=not arguments.no_speculate)
        if text is None:
            _chat(model, arguments, options)
        elif arguments.json:
            print_json(
                _report(model.generate(_build_prompt(model, text, arguments), **options), model.provider)
            )
        else:
            stream = model.stream(_build_prompt(model, text, arguments), **options)
            _print_stream(stream, model)
            print_status(_timing_summary(stream.reply, model.provider))
    except (ModelError, ValueError) as error:
        raise CommandError(with_flags(error, arguments)) from error


def _chat(model: Model, arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    """Answers each line of standard input in one conversation, until the input ends."""
    from gpurt.llm import ContextLengthError

    if not model.has_chat_template:
        raise CommandError("this model has no chat template, so it needs a prompt to continue")
    if is_interactive := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
        print_status("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.")
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    conversation = model.conversation(opening)
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            conversation = model.conversation(opening)
        elif line:
            try:
                _print_stream(conversation.stream(line, **options), model)
            except ContextLengthError as error:
                print_status(f"gpurt: {one_line(with_flags(error, arguments))}, or start again with /clear")
            except KeyboardInterrupt:
                if not is_interactive:
                    raise


def _text(argument: str) -> str:
    """Returns the argument, or the contents of the file that it names as @FILE."""
    try:
        return Path(argument[1:]).read_text("utf-8-sig") if argument.startswith("@") else argument
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {argument[1:]}: {error}") from None


def _json(argument: str) -> Any:
    try:
        return json.loads(_text(argument))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


def _logit_bias(argument: str) -> dict[int, Any]:
    biases = _json(argument)
    if not (isinstance(biases, dict) and all(map(str.isdecimal, biases))):
        raise argparse.ArgumentTypeError("expected a JSON object whose keys are token ids")
    return {int(token): bias for token, bias in biases.items()}


def _build_prompt(model: Model, text: str, arguments: argparse.Namespace) -> str | list[dict[str, str]]:
    if arguments.raw:
        return text
    if arguments.system is not None:
        return [{"role": "system", "content": arguments.system}, {"role": "user", "content": text}]
    if model.has_chat_template:
        return [{"role": "user", "content": text}]
    print_status("This model has no chat template, so it continues the prompt as it stands.")
    return text


def _print_stream(stream: Stream, model: Model) -> None:
    on_terminal = sys.stdout.isatty()
    try:
        for piece in stream:
            print(without_controls(piece) if on_terminal else piece, end="", flush=True)
    finally:
        if stream.reply.tokens:
            print(flush=True)
    if stream.reply.finish_reason == "context_full":
        print_status(f"The reply filled the context of {model.context_length} tokens; see --context-length.")


def _report(reply: Reply, provider: str) -> dict[str, Any]:
    names = ("text", "finish_reason", "tokens", "prompt_tokens", "prompt_seconds", "tokens_per_second")
    return {"provider": provider} | {name: getattr(reply, name) for name in names}


def _timing_summary(reply: Reply, provider: str) -> str:
    speed = reply.tokens_per_second or 1 / reply.prompt_seconds
    return (
        f"prompt: {len(reply.prompt_tokens)} tokens in {reply.prompt_seconds:.2f} s; "
        f"reply: {len(reply.tokens)} tokens at {speed:.1f} tokens/s on {provider}"
    )
