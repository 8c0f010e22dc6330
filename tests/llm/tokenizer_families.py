"""Small tokenizers in the form of each family's published one: its class, pipeline and settings.

The vocabularies are trained here and the templates are written here, so none holds a published file.
"""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

TEXTS = [
    "Hello, world! It's 2024 and they'LL pay $1234567.89.",
    "  two  spaces   1 then\ttabs\t\t2\n\n\nand lines \r\n end ",
    "def camelCase(x):\n    return x/2  # ok//\n",
    "café cafe\u0301 ﬁ \uff21 naïve İ हिन्दी ภาษาไทย 日本語 🙂👍🏽",
    " a",
    "\n",
    "▁x \u00a0y <",
    "<tool_call>{}</tool_call> <think> a </think>",
]
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    rf"{_SUFFIXES}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_QWEN_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
_CASED_WORDS = rf" ?\p{{Lu}}*\p{{Ll}}+{_SUFFIXES}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

TEMPLATE = """{{ bos_token }}
{%- set state = namespace(calls=0) %}
{% for m in messages %}
    {{- 'OPEN' ~ m.role ~ '\\n' }}
    {%- if m.reasoning_content is defined %}<think>{{ m.reasoning_content | trim }}</think>{% endif %}
    {%- if m.content is string %}{{ m.content }}
    {%- elif m.content is defined %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
    {%- for call in m.tool_calls %}
        {%- set state.calls = state.calls + 1 %}
<tool_call>{{ dict(call.function, id=state.calls) | tojson }}</tool_call>
    {%- endfor %}
    {{- 'CLOSE\\n' }}
{%- endfor %}
{% if add_generation_prompt %}OPENassistant {{ pad_token }}{{ image_token }}{% endif %}"""


def _trained(alphabet, spell):
    """Merges are learnt across words, so that a wrong pre-tokenizer gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    trainer = BpeTrainer(vocab_size=480, initial_alphabet=alphabet, max_token_length=6, show_progress=False)
    tokenizer.train_from_iterator([spell(text) for text in TEXTS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def _byte_level(words=None, normalizer=None, ignore_merges=False):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary, merges = _trained(to_bytes.alphabet(), lambda text: to_bytes.pre_tokenize_str(text)[0][0])
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    split = pre_tokenizers.Split(Regex(words), "isolated")
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(prepends):
    learnt, merges = _trained([], lambda text: text.replace(" ", "▁").replace("🙂", ""))
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(learnt, key=learnt.get)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    prefix, strip = [normalizers.Prepend("▁")] * prepends, [decoders.Strip(" ", 1, 0)] * prepends
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


_PIPELINES = {
    "llama2": lambda: _sentencepiece(prepends=True),
    "gemma": lambda: _sentencepiece(prepends=False),
    "llama3": lambda: _byte_level(_LLAMA3_WORDS, ignore_merges=True),
    "qwen": lambda: _byte_level(_QWEN_WORDS, normalizers.NFC()),
    "cased": lambda: _byte_level(_CASED_WORDS),
}
_LLAMA2 = ("llama2", "<s>", "[INST]", "</s>")
_LLAMA3 = ("llama3", "<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>")
_QWEN = ("qwen", None, "<|im_start|>", "<|im_end|>")
_GEMMA = ("gemma", "<bos>", "<start_of_turn>", "<end_of_turn>")
_GENERIC = "PreTrainedTokenizerFast"

# For each: the model type, the class, the pipeline with the first token and a turn's two ends, and settings.
FAMILIES = {
    "llama2": ("llama", "LlamaTokenizer", _LLAMA2, {"legacy": False, "add_bos_token": True}),
    "llama2-legacy": ("llama", "LlamaTokenizerFast", _LLAMA2, {"legacy": True, "add_prefix_space": None}),
    "llama2-unprefixed": ("llama", "LlamaTokenizer", _LLAMA2, {"add_prefix_space": False}),
    "code-llama": ("llama", "CodeLlamaTokenizer", _LLAMA2, {"legacy": None}),
    "code-llama-unprefixed": ("llama", "CodeLlamaTokenizerFast", _LLAMA2, {"add_prefix_space": False}),
    "code-llama-without-bos": ("llama", "CodeLlamaTokenizer", ("llama2", None, "[INST]", "</s>"), {}),
    "code-llama-unstored-bos": (
        "llama",
        "CodeLlamaTokenizer",
        ("llama2", None, "[INST]", "</s>"),
        {"bos_token": "<s>", "add_bos_token": False},
    ),
    "llama3": ("llama", _GENERIC, _LLAMA3, {"add_bos_token": False, "add_eos_token": True}),
    "llama3-misnamed": ("llama", "LlamaTokenizerFast", _LLAMA3, {"legacy": True}),
    "smollm2": ("llama", "GPT2Tokenizer", _QWEN, {}),
    "qwen2": ("qwen2", "Qwen2Tokenizer", _QWEN, {"bos_token": None, "unk_token": None}),
    "qwen2-misnamed": ("qwen2", "LlamaTokenizerFast", _LLAMA3, {}),
    "qwen3": ("qwen3", None, _QWEN, {"extra_special_tokens": {}}),
    "qwen3.5": ("qwen3_5", "Qwen2Tokenizer", _QWEN, {"extra_special_tokens": {"image_token": "<|image|>"}}),
    "qwen3.5-moe": ("qwen3_5_moe", "TokenizersBackend", _QWEN, {}),
    "lfm2": ("lfm2", _GENERIC, _LLAMA3, {"legacy": False}),
    "gemma": ("gemma", "GemmaTokenizer", _GEMMA, {"add_bos_token": True}),
    "gemma2": ("gemma2", None, _GEMMA, {"additional_special_tokens": ["<think>", "<new>"]}),
    "gemma3": ("gemma3_text", "GemmaTokenizer", _GEMMA, {"image_token": "<image_soft_token>"}),
    "gemma3n": ("gemma3n", None, _LLAMA2, {}),
    "gemma4": ("gemma4", "GemmaTokenizer", _GEMMA, {"extra_special_tokens": ["<|video|>"]}),
    "phi3": ("phi3", "LlamaTokenizer", _LLAMA2, {"legacy": False}),
    "phi4": ("phi3", "GPT2Tokenizer", _LLAMA3, {}),
    "phi4-mini": ("phi3", "GPT2Tokenizer", ("cased", None, "<|user|>", "<|end|>"), {}),
    "phi-own-code": ("phi3", "GPT2Tokenizer", _LLAMA3, {"auto_map": {"AutoTokenizer": ["own.Own", None]}}),
    "pythia": ("gpt_neox", "GPTNeoXTokenizer", _QWEN, {}),
    "olmo": ("olmo", None, _LLAMA3, {"add_bos_token": True, "add_prefix_space": True}),
    "cohere": (
        "cohere2",
        "CohereTokenizerFast",
        _LLAMA3,
        {"additional_special_tokens": ["</think>", "<new>"]},
    ),
    "ergo": ("ergo", None, _LLAMA2, {}),
    "unknown-class": ("llama", "NovelTokenizer", _LLAMA2, {}),
}


def write_family(folder, family, version):
    """As transformers `version` saves it: 4 lists added tokens in the config, 3 in files of their own."""
    model_type, kind, (pipeline, first, opening, closing), settings = FAMILIES[family]
    tokenizer = _PIPELINES[pipeline]()
    tokenizer.add_special_tokens([first] if first else [])
    tokenizer.add_special_tokens([opening, AddedToken(closing, rstrip=True, normalized=False)])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<tool_call>", "</tool_call>")])
    if first:
        special_tokens = [(first, tokenizer.token_to_id(first))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A", special_tokens=special_tokens)
    template = TEMPLATE.replace("OPEN", opening).replace("CLOSE", closing)
    config = {"bos_token": first, "eos_token": closing} | ({"tokenizer_class": kind} if kind else {})
    files = {"config.json": {"model_type": model_type}}
    unlisted = {"</think>": tokenizer.get_vocab_size()}  # a token that tokenizer.json lacks
    if version == 3:
        files["added_tokens.json"] = unlisted
        files["special_tokens_map.json"] = {"pad_token": {"content": "<pad>", "lstrip": True}}
        config["pad_token"] = closing
    elif version == 4:
        added = {entry.pop("id"): entry for entry in json.loads(tokenizer.to_str())["added_tokens"]}
        config["added_tokens_decoder"] = added | {i: {"content": text} for text, i in unlisted.items()}
        files["special_tokens_map.json"] = {"pad_token": opening}
    if version == 5:
        (folder / "chat_template.jinja").write_text(template)
    else:
        config["chat_template"] = template
    for name, values in (files | {"tokenizer_config.json": config | settings}).items():
        (folder / name).write_text(json.dumps(values))
    tokenizer.save(str(folder / "tokenizer.json"))
