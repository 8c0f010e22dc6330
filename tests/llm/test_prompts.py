"""Token ids of prompts and chats, against transformers."""

import pytest

from gpurt.llm import ModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.tokenizer import Tokenizer
from tests.llm.checkpoints import edit_json
from tests.llm.tokenizer_families import FAMILIES, TEXTS, write_family

pytestmark = pytest.mark.oracles

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2.5, "b": ["é", None, True]}}}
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
    spelled = [f"a {text} b{text}\n{text}" for text in added if text != "<FILL_ME>"]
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
    # In these, a tag of the last text is special, and so is text in a message.
    assert_same_ids(ours, oracle, [*(CHATS[:-1] if family in ("gemma2", "cohere") else CHATS), TOOL_CHAT])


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


@pytest.mark.parametrize("family", [family for family in FAMILIES if family.startswith("code-llama")])
@pytest.mark.parametrize("normalized", [False, True])
def test_infilling(tmp_path, family, normalized):
    write_family(tmp_path, family, 4)
    listed = {"900": {"content": "▁<MID>", "normalized": normalized, "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    ours, _ = load_both(tmp_path)
    for prefix, suffix in [TEXTS[:2], TEXTS[2:4], ("", " a"), (" a ", ""), ("a <MID>", "</s>b▁<MID>")]:
        prompt = f"{prefix}<FILL_ME>{suffix}"
        _, oracle = load_both(tmp_path)  # afresh, since infilling leaves it with another normalizer
        assert ours.encode(prompt) == oracle(prompt)["input_ids"], prompt
    assert_same_ids(ours, load_both(tmp_path)[1], [])


def decoder_only_model_types():
    from transformers.models.auto import modeling_auto as auto

    with_encoder = {
        *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *("bert-generation", "git", "musicgen", "musicgen_melody", "trocr", "whisper", "xlnet"),
    }
    not_loadable = {"gemma4_assistant", "gpt-sw3"}  # without more settings, and without sentencepiece
    return sorted(set(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - with_encoder - not_loadable)


@pytest.mark.parametrize("declared", [None, "CodeGenTokenizer"])
def test_each_model_type_gets_the_class_that_transformers_gives_it(tmp_path, declared):
    write_family(tmp_path, "llama2", 5)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    differing, refused = [], []
    for model_type in decoder_only_model_types():
        edit_json(tmp_path / "config.json", model_type=model_type)
        try:
            ours, oracle = load_both(tmp_path)
        except ModelError:
            refused.append(model_type)
            continue
        prompt = "".join([*TEXTS, *oracle.all_special_tokens])
        if ours.encode(prompt) != oracle(prompt)["input_ids"]:
            differing.append(model_type)
    assert not differing
    assert refused == (
        [] if declared else ["biogpt", "cpmant", "ctrl", "gpt_neox_japanese", "openai-gpt", "xglm"]
    )


@pytest.mark.models
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        "microsoft/phi-1_5",
    ],
)
def test_published_tokenizers(name):
    ours, oracle = load_both(name)
    assert_same_ids(ours, oracle, CHATS if oracle.chat_template else [])
