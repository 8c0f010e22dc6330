"""The tokenizer classes for which transformers 5 replaces the pipeline that `tokenizer.json` describes.

Such a class keeps the file's vocabulary and merges, and brings the rest itself: either byte-level BPE or
SentencePiece's BPE, each with a few options.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from gpurt.llm.files import JsonConfig
from gpurt.llm.tokenizer_infilling import INFILLING_TOKENS

_SPACE = "▁"  # SentencePiece's


@dataclass(frozen=True)
class TokenizerClass:
    """The pipeline and default special tokens of one of transformers' tokenizer classes."""

    set_pipeline: Callable[[Tokenizer, JsonConfig], None]
    default_tokens: Mapping[str, str]
    leading_tokens: tuple[str, ...] | None = None
    """The names of the tokens that it puts before a prompt. None keeps the file's post-processor."""
    resets: Literal["all", "unnamed"] | None = None
    """Which special tokens it adds afresh, so that they lose the files' flags, such as `lstrip`."""
    infills: bool = False


def _set_bpe(tokenizer: Tokenizer, *, byte_fallback: bool, unk_token: str | None = None) -> None:
    model = tokenizer.model
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token, model.dropout, model.ignore_merges = unk_token, None, False


def _set_byte_level(
    tokenizer: Tokenizer,
    config: JsonConfig,
    *,
    nfc: bool = True,
    digits: bool = False,
    words: str | None = None,
) -> None:
    """Sets up byte-level BPE. `digits` isolates each digit, and `words` replaces GPT-2's pattern."""
    _set_bpe(tokenizer, byte_fallback=False)
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = []
    if digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if words:
        steps.append(pre_tokenizers.Split(Regex(words), "isolated"))
    to_bytes = pre_tokenizers.ByteLevel(config.get("add_prefix_space", bool, False), use_regex=not words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _qwen_regex(letters: str) -> str:
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
    return "|".join(words)


def _set_sentencepiece(tokenizer: Tokenizer, *, unk_token: str | None, strips_space: bool) -> None:
    _set_bpe(tokenizer, byte_fallback=True, unk_token=unk_token)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strips_space)


def _set_llama(tokenizer: Tokenizer, config: JsonConfig) -> None:
    """Sets up Llama's SentencePiece pipeline."""
    has_prefix = config.get("add_prefix_space", bool, True)
    scheme = "never" if not has_prefix else "always" if config.get("legacy", bool, False) else "first"
    _set_sentencepiece(tokenizer, unk_token=None, strips_space=has_prefix)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)


def _set_code_llama(tokenizer: Tokenizer, config: JsonConfig) -> None:
    scheme = "first" if config.get("add_prefix_space", bool, True) else "never"
    _set_sentencepiece(tokenizer, unk_token=tokenizer.model.unk_token, strips_space=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)


def _set_gemma(tokenizer: Tokenizer, config: JsonConfig) -> None:
    _set_sentencepiece(tokenizer, unk_token=tokenizer.model.unk_token, strips_space=False)
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)


def _tokens(**spellings: str) -> dict[str, str]:
    return {f"{name}_token": spelling for name, spelling in spellings.items()}


_END = "<|endoftext|>"
_LLAMA_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_GEMMA_TOKENS = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>")
_GPT2_TOKENS = _tokens(bos=_END, eos=_END, unk=_END)
_QWEN_TOKENS = _tokens(eos=_END, unk=_END, pad=_END)
_COHERE_TOKENS = _tokens(
    bos="<BOS_TOKEN>",
    eos="<|END_OF_TURN_TOKEN|>",
    unk="<UNK>",
    sep="<SEP>",
    pad="<PAD>",
    cls="<CLS>",
    mask="<MASK_TOKEN>",
)
_GPT2 = TokenizerClass(partial(_set_byte_level, nfc=False), _GPT2_TOKENS)

# By name, without `Tokenizer` or `TokenizerFast`.
CLASSES = {
    "Llama": TokenizerClass(_set_llama, _LLAMA_TOKENS),
    "CodeLlama": TokenizerClass(
        _set_code_llama, _LLAMA_TOKENS | INFILLING_TOKENS, leading_tokens=("bos_token",), infills=True
    ),
    "Gemma": TokenizerClass(_set_gemma, _GEMMA_TOKENS | _tokens(mask="<mask>")),
    "Ergo": TokenizerClass(_set_gemma, _GEMMA_TOKENS | _tokens(eos="<ctrl100>"), leading_tokens=()),
    "GPT2": _GPT2,
    "CodeGen": _GPT2,
    "GPTNeoX": TokenizerClass(_set_byte_level, _GPT2_TOKENS | _tokens(pad="<|padding|>"), leading_tokens=()),
    "Cohere": TokenizerClass(partial(_set_byte_level, digits=True), _COHERE_TOKENS, resets="unnamed"),
    "Qwen2": TokenizerClass(
        partial(_set_byte_level, words=_qwen_regex(r"\p{L}")), _QWEN_TOKENS, resets="all"
    ),
    "Qwen3_5": TokenizerClass(partial(_set_byte_level, words=_qwen_regex(r"\p{L}\p{M}")), _QWEN_TOKENS),
}
