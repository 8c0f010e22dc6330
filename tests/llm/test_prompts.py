"""Token ids of prompts and chats, against transformers."""

import pytest

from gpurt.llm.files import ModelFiles
from gpurt.llm.tokenizer import Tokenizer
from tests.llm.checkpoints import edit_json
from tests.llm.tokenizer_families import FAMILIES, TEXTS, write_family

pytestmark = pytest.mark.oracles

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2.5, "b": ["é", None, True]}}}
INFILLING = ("▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>", "<FILL_ME>")  # Code Llama's, which gpurt does not add
CHATS = [[{"role": "system", "content": text}, {"role": "user", "content": text}] for text in TEXTS]
TOOL_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": text} for text in TEXTS[:3]]},
    {"role": "assistant", "content": None, "reasoning": " hm ", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "", "tool_calls": None},
]


def load_both(source):
    import transformers

    return Tokenizer(ModelFiles(source)), transformers.AutoTokenizer.from_pretrained(source)


def chat_ids(oracle, messages, **options):
    return oracle.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def assert_same_ids(ours, oracle, chats):
    added = [token.content for token in oracle.added_tokens_decoder.values()]
    spelled = [f"a {text} b{text}\n{text}" for text in added if text not in INFILLING]
    for text in [*TEXTS, *spelled]:
        ids = oracle(text)["input_ids"]
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == oracle.decode(ids, skip_special_tokens=True), text
    for messages in chats:
        assert ours.encode_chat(messages) == chat_ids(oracle, messages), messages


@pytest.mark.parametrize("version", [3, 4, 5])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family, version):
    write_family(tmp_path, family, version)
    ours, oracle = load_both(tmp_path)
    # Here `<think>` is special, and so is text in a message.
    assert_same_ids(ours, oracle, [*(CHATS[:-1] if family == "gemma2" else CHATS), TOOL_CHAT])


@pytest.mark.parametrize("controls", [None, [], ["</tool_call>"]])
@pytest.mark.parametrize("family", ["llama2", "llama3", "qwen2", "gemma3"])
def test_control_tokens_in_messages_are_text_as_when_transformers_sanitizes(tmp_path, family, controls):
    write_family(tmp_path, family, 4)
    edit_json(tmp_path / "tokenizer_config.json", sanitize_control_tokens=True, chat_control_tokens=controls)
    ours, oracle = load_both(tmp_path)
    messages = [{"role": "user", "content": f"a{oracle.eos_token} b <tool_call>c</tool_call>"}]
    assert ours.encode_chat(messages) == chat_ids(oracle, messages)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"add_prefix_space": True},
        {"added_tokens_decoder": {"900": {"content": "<think>", "lstrip": True}}},
        {"pad_token": {"__type": "AddedToken", "content": "<p>", "rstrip": True}, "bos_token": "<tool_call>"},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("family", ["llama3", "qwen2", "smollm2"])
def test_settings(tmp_path, family, settings):
    write_family(tmp_path, family, 4)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert_same_ids(*load_both(tmp_path), CHATS[:-1])


@pytest.mark.models
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_tokenizers(name):
    ours, oracle = load_both(name)
    assert_same_ids(ours, oracle, CHATS if oracle.chat_template else [])
