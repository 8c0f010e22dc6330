"""Assembles a tokenizer from a model's files, with the precedence that transformers gives them."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from gpurt.llm.errors import ModelError
from gpurt.llm.files import ADDED_TOKENS, JsonConfig, ModelFiles
from gpurt.llm.tokenizer_choice import tokenizer_class
from gpurt.llm.tokenizer_classes import TokenizerClass

# In the order in which they get new ids.
_STANDARD_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_DECODER, _EXTRA, _ADDITIONAL = "added_tokens_decoder", "extra_special_tokens", "additional_special_tokens"


def load_tokenizer(files: ModelFiles) -> tuple[tokenizers.Tokenizer, dict[str, str], TokenizerClass | None]:
    """Returns the tokenizer, its named tokens such as `bos_token`, and its class, if any."""
    path, config = files.fetch("tokenizer.json"), files.config("tokenizer_config.json")
    try:
        text = path.read_text("utf-8-sig")
        stored = tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is truncated or is not a tokenizer: {error}") from error
    defaults = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
    kind = tokenizer_class(files, is_byte_level='"ByteLevel"' in text)
    if not isinstance(stored.model, tokenizers.models.BPE):
        kind = None  # transformers would read its vocabulary as BPE without merges, and spell out every word
    if kind:
        tokenizer = tokenizers.Tokenizer(stored.model)
        tokenizer.post_processor = stored.post_processor  # `add_bos_token` in the config does not count
        kind.set_pipeline(tokenizer, config)
        if tokenizer.model.byte_fallback and stored.token_to_id("▁") is None:  # it would drop every space
            raise ModelError(
                f"{path} does not hold the SentencePiece vocabulary that its tokenizer_class needs"
            )
        defaults |= kind.default_tokens
    tokenizer.no_truncation()  # a file saved in training may ask for either
    tokenizer.no_padding()

    named, unnamed = special_tokens(files, defaults)
    names = {token.content for token in named.values()}
    added = _added_tokens(files, stored, names | {token.content for token in unnamed})
    for token in added:
        if token.content in names:
            token.special = True
    tokenizer.add_tokens(added)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    specials = [*named.values(), *unnamed]
    tokenizer.add_tokens([token for token in specials if token.content not in present])
    if kind and kind.resets:
        reset = specials if kind.resets == "all" else unnamed
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in reset])
    if kind and kind.leading_tokens is not None:
        leading = [name for name in kind.leading_tokens if name in named]
        ids = [(name, tokenizer.token_to_id(named[name].content)) for name in leading]
        tokenizer.post_processor = processors.TemplateProcessing([*leading, "$A"], special_tokens=ids)
    tokenizer.encode_special_tokens = config.get("split_special_tokens", bool, False)
    return tokenizer, {name: token.content for name, token in named.items()}, kind


def special_tokens(
    files: ModelFiles, defaults: Mapping[str, str]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Returns the named special tokens and the others. Only older configs use special_tokens_map.json."""
    config = files.config("tokenizer_config.json")
    stated = config.values
    older = {} if _DECODER in stated else files.config("special_tokens_map.json").values

    merged: dict[str, Any] = dict.fromkeys(_STANDARD_NAMES) | dict(defaults) | stated | older
    entries = {name: value for name, value in merged.items() if name.endswith("_token")}
    # For a model's own names, such as `image_token`, the config wins.
    entries |= {k: v for k, v in stated.items() if k in entries and k not in _STANDARD_NAMES and v}
    for source in (stated, older):
        if isinstance(source.get(_EXTRA), dict):
            entries |= source[_EXTRA]
    named = {
        name: _parse_token(config, name, value, special=True)
        for name, value in entries.items()
        if value and (name in _STANDARD_NAMES or isinstance(value, str | dict))  # not `add_bos_token`
    }

    extras = (stated.get(_EXTRA) or stated.get(_ADDITIONAL), older.get(_EXTRA))
    lists = [each for each in extras if isinstance(each, list)]
    lists = lists or [JsonConfig(config.path, merged).get(_ADDITIONAL, list, [])]
    return named, [_parse_token(config, _EXTRA, value, special=True) for each in lists for value in each]


def _added_tokens(files: ModelFiles, stored: tokenizers.Tokenizer, special: set[str]) -> list[AddedToken]:
    """Returns the added tokens in the order of their stated ids. New ones get the next free id."""
    config = files.config("tokenizer_config.json")
    if _DECODER in config.values:
        entries = config.section(_DECODER).values
        if bad := [index for index in entries if not index.isdecimal()]:
            raise ModelError(f"{config.path}: {_DECODER!r} has the key {bad[0]!r}, which is not a token id")
        by_id = {int(index): _parse_token(config, _DECODER, entry) for index, entry in entries.items()}
    else:
        files.fetch_optional(ADDED_TOKENS)
        ids = files.config(ADDED_TOKENS)
        by_id = {ids.get(text, int): AddedToken(text, special=text in special) for text in ids.values}
        by_id |= stored.get_added_tokens_decoder()
    return [by_id[index] for index in sorted(by_id)]


def _parse_token(config: JsonConfig, key: str, entry: Any, **imposed: bool) -> AddedToken:
    """Parses a config entry: a token's text, or an object with the text and its flags."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    flags = {flag: fields[flag] for flag in _FLAGS if fields.get(flag) is not None}
    if not isinstance(fields.get("content"), str) or not all(type(each) is bool for each in flags.values()):
        raise ModelError(f"{config.path.parent}: the tokenizer's {key!r} holds {entry!r}, which is no token")
    return AddedToken(fields["content"], **flags | imposed)
