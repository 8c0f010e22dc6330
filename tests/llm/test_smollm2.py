"""The real SmolLM2-135M-Instruct, from the Hub and from onnxruntime-genai's model builder."""

import subprocess
import sys

import onnx
import pytest

from gpurt.llm import Model
from gpurt.llm.files import ModelFiles
from gpurt.llm.tokenizer import Tokenizer
from gpurt.llm.writer.convert import convert
from tests.llm.graphs import CPU
from tests.support.passages import REPEATING
from tests.support.zoo import GREEDY_IDS, GREEDY_INT4_IDS, PROMPT_IDS, SMOLLM2, builder_folder

pytestmark = pytest.mark.models

QUESTION = "What is the capital of France?"
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
BUILDS = [
    ("float32", "fp32", "cpu"),
    ("float16", "fp16", "cuda"),
    ("int4", "int4", "cpu"),
    ("int4", "int4", "cuda"),
]


@pytest.mark.sample
def test_the_readme_command(conversions, monkeypatch):
    monkeypatch.setenv("GPURT_CACHE_DIR", str(conversions.parent))
    command = [sys.executable, "-m", "gpurt", "generate", SMOLLM2, QUESTION, "--provider", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("The capital of France is Paris.")
    assert result.stderr.endswith(f"tokens/s on {CPU}\n")


def test_greedy_tokens(provider):
    reply = Model(SMOLLM2, provider=provider).generate(PROMPT, max_tokens=16)
    assert (reply.prompt_tokens, reply.tokens) == (PROMPT_IDS, GREEDY_IDS)


def test_int4_answers_as_the_builders_does():
    assert (
        Model(SMOLLM2, provider=CPU, precision="int4").generate(PROMPT, max_tokens=16).tokens
        == GREEDY_INT4_IDS
    )


@pytest.mark.parametrize(("precision", "flag", "device"), BUILDS)
def test_builder_folders(precision, flag, device):
    reply = Model(builder_folder(flag, device), provider=CPU).generate(PROMPT, max_tokens=16)
    assert reply.tokens == (GREEDY_INT4_IDS if precision == "int4" else GREEDY_IDS)


@pytest.mark.parametrize(("precision", "flag", "device"), BUILDS)
def test_the_graph_has_the_builders_form(precision, flag, device):
    def form(folder):
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        boundary = {value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
        return boundary, [(node.domain, node.op_type) for node in graph.node if node.op_type != "Constant"]

    assert form(convert(ModelFiles(SMOLLM2), precision, device)) == form(builder_folder(flag, device))


@pytest.mark.sample
def test_chat_tokens_agree_with_transformers():
    import transformers

    roles, texts = ["user", "assistant", "user"], ["Grüße 🙂", " two  spaces\n", "{{ 1 }} 日本語"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    oracle = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(ModelFiles(SMOLLM2)).encode_chat(messages) == expected


def test_a_second_turn_computes_only_what_is_new():
    model = Model(SMOLLM2, provider=CPU)
    chat = model.conversation()
    first, second = chat.generate(QUESTION, max_tokens=30), chat.generate("And of Italy?", max_tokens=12)
    assert second.reused_tokens == len(first.prompt_tokens) + len(first.tokens) - 1
    assert second.tokens == model.generate(chat.messages[:-1], max_tokens=12).tokens
    assert "Rome" in second.text


@pytest.mark.parametrize("chat", REPEATING.values(), ids=REPEATING)
def test_quoting_takes_fewer_steps_and_gives_the_same_reply(chat):
    model = Model(SMOLLM2, provider=CPU)
    reply = model.generate(chat, max_tokens=64)
    assert len(reply.tokens) / model.engine.stats().steps >= 1.5
    assert reply.tokens == Model(SMOLLM2, provider=CPU, speculate=False).generate(chat, max_tokens=64).tokens
