"""The options that choose and load a language model, which `generate` and `serve` share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from gpurt.cli.plugins import full_provider_name
from gpurt.cli.sessions import add_provider_arguments, require_provider
from gpurt.cli.terminal import PRECISIONS

if TYPE_CHECKING:
    from gpurt.llm import Model


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a Hub name or folder: a Llama, Qwen2 or Qwen3 checkpoint, a builder's output or a package",
    )
    group = parser.add_argument_group("the model")
    add = group.add_argument
    add("--revision", help="a Hub model's branch, tag or commit")
    add_provider_arguments(group)
    add(
        "--precision",
        choices=PRECISIONS,
        help="what a checkpoint is converted to (default: float16 on cuda, float32 on cpu)",
    )
    add("--context-length", type=int, metavar="N", help="tokens for prompt and reply (default: up to 4096)")
    add("--value-layout", choices=("BNSH", "BNHS"), help="use a KV cache without pages, in this layout")


def load_model(arguments: argparse.Namespace, **engine_options: Any) -> Model:
    from gpurt.llm import Model

    require_provider(arguments)
    return Model(
        arguments.model,
        revision=arguments.revision,
        precision=arguments.precision,
        provider=arguments.provider and full_provider_name(arguments.provider),
        provider_options=dict(arguments.option),
        context_length=arguments.context_length,
        value_layout=arguments.value_layout,
        progress=True,
        **engine_options,
    )
