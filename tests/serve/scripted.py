"""Tiny models that recite a script, under chat templates that take tools in each family's form."""

import json
from typing import NamedTuple

import numpy as np

from tests.llm.checkpoints import CONFIG, END, byte_tokenizer, seeded_tensors, write_checkpoint

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The forecast",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "enum": ["Oslo", "Rome"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


class Family(NamedTuple):
    instructions: str
    """What the template says of tool calls."""
    script: list[str]
    """The model's reply, token by token. No token may come twice."""
    special: tuple[str, ...] = ()


FAMILIES = {
    "hermes": Family(
        'Call as <tool_call>{"name": N, "arguments": A}</tool_call>, after <think></think>.',
        ["<think>", "\nIt may", " rain.\n", "</think>", "\n\nLet me", " look.\n", "<tool_call>",
         '\n{"name": "get_weather", ', '"arguments": {"city": "Oslo", "days": 2}}\n', "</tool_call>"],
    ),
    "llama": Family(
        'Call as {"name": function name, "parameters": A}.',
        ["<|python_tag|>", '{"name": "get_weather", "parameters"', ': {"city": "Oslo", "days": 2}}'],
        special=("<|python_tag|>",),
    ),
    "xml": Family(
        "Call as <tool_call><function=N><parameter=P>V</parameter></function></tool_call>.",
        ["<tool_call>", "\n<function=get_weather>\n<parameter=city>\nOs", "lo\n</parameter>\n",
         "<parameter=days>\n2\n</parameter>\n</function>\n", "</tool_call>"],
    ),
    "pythonic": Family(
        "Call between <|tool_call_start|> and <|tool_call_end|>.",
        ["<|tool_call_start|>", "[get_weather(city='Oslo'", ", days=2), get_weather",
         '(city="Rome")]', "<|tool_call_end|>"],
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
}  # fmt: skip


def chat_template(family):
    return (
        "{% if tools %}<|start|>system:{{ tools | tojson }}{% raw %}"
        + family.instructions
        + "{% endraw %}<|end|>{% endif %}"
        "{% for message in messages %}<|start|>{{ message.role }}:{{ message.content }}"
        "{% for call in message.tool_calls %}{{ call.function.arguments.city }}{% endfor %}<|end|>"
        "{% endfor %}<|start|>assistant:{{ '' + prefill | default('') }}"
    )


def scripted_tokenizer(family):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(list(family.special))
    tokenizer.add_tokens([piece for piece in family.script if piece not in family.special])
    return tokenizer


def write_scripted_model(folder, family):
    """Writes a bigram model in which the colon that ends a prompt starts the script."""
    tokenizer = scripted_tokenizer(family)
    config = CONFIG | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": END}
    tensors = seeded_tensors(config)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[:] = 0  # the layers add nothing, so the logits depend on the last token alone
    chain = [*map(tokenizer.token_to_id, [":", *family.script]), END]
    axes = np.eye(len(chain) - 1, CONFIG["hidden_size"], dtype=np.float32)
    tensors["model.embed_tokens.weight"][chain[:-1]] = axes
    tensors["lm_head.weight"][chain[1:]] = 5 * axes
    write_checkpoint(folder, tensors, **config)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": chat_template(family)}))
    return folder
