"""The tokenizer classes for which transformers 5 replaces the pipeline that `tokenizer.json` describes.

Such a class keeps the file's vocabulary, merges and post-processor, and brings the rest itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from gpurt.llm.files import Config, ModelFiles

_SPACE = "▁"  # SentencePiece's


@dataclass(frozen=True)
class TokenizerClass:
    set_pipeline: Callable[[Tokenizer, Config], None]
    default_tokens: Mapping[str, str]
    resets_special_tokens: bool = False
    """Whether its special tokens lose the files' flags, such as `lstrip`."""


def tokenizer_class(files: ModelFiles, is_byte_level: bool) -> TokenizerClass | None:
    """The class that `AutoTokenizer` would choose, or None if it would take the file as it stands."""
    model = files.config("config.json")
    model_type = model.get("model_type", str, "")
    model_type = model_type or files.config("genai_config.json").section("model").get("type", str, "")
    declared = files.config("tokenizer_config.json").get("tokenizer_class", str, "")
    declared = (declared or model.get("tokenizer_class", str, "")).removesuffix("Fast")
    name = _IMPOSED_CLASSES.get(model_type, declared or _DEFAULT_CLASSES.get(model_type))
    return None if name == "LlamaTokenizer" and is_byte_level else _CLASSES.get(name or "")


def _set_bpe(tokenizer: Tokenizer, *, byte_fallback: bool, unk_token: str | None = None) -> None:
    model = tokenizer.model
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token, model.dropout, model.ignore_merges = unk_token, None, False


def _sentencepiece_decoder(*last_steps: Any) -> Any:
    return decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *last_steps]
    )


def _llama(tokenizer: Tokenizer, config: Config, *, honours_legacy: bool = True) -> None:
    has_prefix = config.get("add_prefix_space", bool, True)
    is_legacy = honours_legacy and config.get("legacy", bool, False)
    scheme = "never" if not has_prefix else "always" if is_legacy else "first"
    _set_bpe(tokenizer, byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    tokenizer.decoder = _sentencepiece_decoder(*[decoders.Strip(" ", left=1)] * has_prefix)


def _gemma(tokenizer: Tokenizer, config: Config) -> None:
    _set_bpe(tokenizer, byte_fallback=True, unk_token=tokenizer.model.unk_token)
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = _sentencepiece_decoder()


def _gpt2(tokenizer: Tokenizer, config: Config) -> None:
    _set_bpe(tokenizer, byte_fallback=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(config.get("add_prefix_space", bool, False))
    tokenizer.decoder = decoders.ByteLevel()


def _qwen(tokenizer: Tokenizer, config: Config, *, letters: str) -> None:
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
    _set_bpe(tokenizer, byte_fallback=False)
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(config.get("add_prefix_space", bool, False), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex("|".join(words)), "isolated"), to_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()


_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(partial(_llama, honours_legacy=False), _LLAMA_TOKENS),
    "GemmaTokenizer": TokenizerClass(_gemma, _GEMMA_TOKENS),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS),
    "CodeGenTokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, letters=r"\p{L}"), _QWEN_TOKENS, True),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, letters=r"\p{L}\p{M}"), _QWEN_TOKENS),
}

# By model type: the class for files that name none, and the class that overrules the one they name.
_DEFAULT_CLASSES = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "phi": "GPT2Tokenizer",
}
_IMPOSED_CLASSES = {
    **dict.fromkeys(("ernie4_5", "granite", "granitemoe", "granitemoehybrid", "internlm2"), None),
    **dict.fromkeys(("mistral", "nemotron", "olmo2", "olmo3", "phi3", "phimoe"), None),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}
