"""What a request may hold: token ids, tools, template arguments, and the options that are checked."""

import numpy as np
import pytest

from gpurt.llm import Model
from gpurt.llm.files import ModelFiles
from gpurt.llm.tokenizer import Tokenizer
from tests.llm.checkpoints import (
    END,
    START,
    TEMPLATE,
    byte_tokenizer,
    edit_json,
    write_checkpoint,
    write_tokenizer,
)
from tests.llm.test_text import sentencepiece_tokenizer
from tests.support import CPU

CHAT = [{"role": "user", "content": "Hi"}]
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ note }}{{ enable_thinking is false }}" + TEMPLATE
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"))
    write_tokenizer(folder, chat_template=WITH_TOOLS, bos_token="<|start|>")
    return folder


@pytest.fixture
def model(folder):
    return Model(folder, provider=CPU)


def test_token_ids_are_a_prompt(model):
    reply = model.generate("Hello", max_tokens=5)
    for ids in (reply.prompt_tokens, np.array(reply.prompt_tokens)):
        assert model.generate(ids, max_tokens=5).text == reply.text


def test_tools_and_arguments_reach_the_template_as_text(model):
    tools = [{"description": "ends <|end|>"}]
    chat = [*CHAT, {"role": "tool", "content": "<|start|>"}]
    arguments = {"note": "<|start|>", "enable_thinking": False}
    tokens = model.prepare(chat, tools=tools, template_args=arguments).reply.prompt_tokens
    assert byte_tokenizer().decode(tokens) == (
        '[{"description": "ends <|end|>"}]<|start|>Trueuser:Hitool:<|start|>assistant:'
    )
    assert [token for token in tokens if token >= START] == [START, END, START, END, START]


def test_tools_choose_the_template_named_for_them(tmp_path):
    templates = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools[0].a }}"},
    ]
    write_tokenizer(tmp_path, chat_template=templates)
    tokenizer = Tokenizer(ModelFiles(tmp_path))
    texts = [tokenizer.decode(tokenizer.encode_chat(CHAT, tools)) for tools in (None, [], [{"a": "b"}])]
    assert texts == ["plain", "plain", "b"]


def test_eos_can_be_ignored_and_special_tokens_kept(checkpoint):
    edit_json(checkpoint / "generation_config.json", eos_token_id=END)
    model, options = Model(checkpoint, provider=CPU), {"max_tokens": 2, "logit_bias": {END: 100}}
    assert model.generate("Hi", **options).tokens == [END]
    reply = model.generate("Hi", ignore_eos=True, keep_special_tokens=["<|end|>"], **options)
    assert (reply.text, reply.finish_reason) == ("<|end|><|end|>", "max_tokens")


@pytest.mark.parametrize(
    ("make", "text", "ids"),
    [
        (byte_tokenizer, "a é\n日<|end|>", None),
        (sentencepiece_tokenizer, " worldé<s>", [2, 3 + 0xC3, 3 + 0xA9, 0]),
    ],
)
def test_token_bytes_add_up_to_the_text(tmp_path, make, text, ids):
    make().save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(ModelFiles(tmp_path))
    assert b"".join(map(tokenizer.token_bytes, ids or tokenizer.encode(text))) == text.encode()


def test_bad_requests_name_their_cause(model):
    for prompt, options, cause in [
        ([1, 264], {}, "holds 264, but token ids are whole numbers below 264"),
        ([1, -1], {}, "holds -1"),
        ([1, 2.0], {}, "holds 2.0"),
        ("Hi", {"tools": [{}]}, "need messages"),
        (CHAT, {"tools": {"type": "function"}}, "tools must be a list"),
        (CHAT, {"tools": [{"f": print}]}, "only JSON data"),
        (CHAT, {"template_args": {"messages": []}}, "cannot replace 'messages'"),
        (CHAT, {"template_args": {"bos_token": ""}}, "cannot replace 'bos_token'"),
        (CHAT, {"template_args": ["a"]}, "template_args must be"),
        ("Hi", {"min_p": 2}, "min_p"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("Hi", {"presence_penalty": 1e39}, "presence_penalty"),
        ("Hi", {"logit_bias": {"7": 1}}, "logit_bias must be"),
        ("Hi", {"logit_bias": {999: 1}}, "logit_bias holds 999"),
        ("Hi", {"logprobs": 21}, "at most 20"),
        ("Hi", {"n": 0}, "n must be"),
        ("Hi", {"n": 2}, "generate_batch"),
        ("Hi", {"choices": "yes"}, "choices must be"),
        ("Hi", {"regex": "a", "choices": ["a"]}, "regex cannot be combined with choices"),
        ("Hi", {"regex": "a", "ignore_eos": True}, "regex cannot be combined with ignore_eos"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.stream(prompt, **options)


def test_a_request_is_submitted_once(model):
    request = model.prepare("Hi")
    model.engine.submit(request, print)
    with pytest.raises(ValueError, match="submitted already"):
        model.engine.submit(request, print)


def test_a_revision_is_for_hub_models(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: asked.append(revision) or folder
    )
    assert len(Model("some/model", revision="v2", provider=CPU).generate("Hi", max_tokens=2).tokens) == 2
    assert asked[0] == "v2" and set(asked[1:]) <= {folder.name}
    with pytest.raises(ValueError, match="is a folder, so it has no revision 'v2'"):
        Model(folder, revision="v2")
