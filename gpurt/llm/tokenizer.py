"""From prompts and chat messages to token ids, and back."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from gpurt.llm.chat_encoder import ChatEncoder
from gpurt.llm.files import JsonConfig, ModelFiles
from gpurt.llm.messages import Message, map_strings, plain_messages, with_reasoning_aliases
from gpurt.llm.template import read_template
from gpurt.llm.tokenizer_files import load_tokenizer, special_tokens
from gpurt.llm.tokenizer_infilling import FILL, InfillingEncoder

# The byte that each character of a byte-level BPE vocabulary stands for.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_LEVEL |= {chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Tokenizer:
    """A model's tokenizer, with its chat template and end-of-sequence ids."""

    def __init__(self, files: ModelFiles) -> None:
        self._tokenizer, named_tokens, kind = load_tokenizer(files)
        self._infilling: InfillingEncoder | None = None
        if kind and kind.infills and "fill_token" in named_tokens:
            self._infilling = InfillingEncoder(self._tokenizer, named_tokens)
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = {index: token.content for index, token in added.items() if token.special}
        self.added_tokens = {token.content: index for index, token in added.items()}
        self.template = read_template(files, named_tokens)
        self.tool_template = read_template(files, named_tokens, "tool_use") or self.template
        self.eos_ids = self._read_eos_ids(files)
        self._chat, self._tool_chat = (
            ChatEncoder(self._tokenizer, each, self._other_controls(files, each.source)) if each else None
            for each in (self.template, self.tool_template)
        )
        decoder = repr(self._tokenizer.decoder)
        self._is_byte_level = "ByteLevel" in decoder
        self.known_texts: dict[int, str] | None = None if re.search("BPEDecoder|CTC", decoder) else {}
        """The memo of `Detokenizer`. In those two decoders, a token's text depends on its neighbours."""
        spelled = {byte: self._tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        self._byte_ids = {byte: index for byte, index in spelled.items() if index is not None}
        self._bytes = {index: byte for byte, index in self._byte_ids.items()}

    def to_json(self) -> str:
        """Returns the tokenizer in the form of a tokenizer.json."""
        return str(self._tokenizer.to_str())

    def decode(self, ids: list[int]) -> str:
        """Decodes ids without special or unknown tokens. Invalid UTF-8 is replaced as Python replaces it."""
        spell = self._tokenizer.id_to_token
        ordinary = (token for token in ids if token not in self.special_tokens and spell(token))
        valid: list[int] = []
        # The library would replace every byte of a run of fallback bytes, if one of them were invalid.
        for are_bytes, run in itertools.groupby(ordinary, self._bytes.__contains__):
            if are_bytes:
                repaired = bytes(self._bytes[token] for token in run).decode(errors="replace").encode()
                valid += (self._byte_ids[byte] for byte in repaired if byte in self._byte_ids)
            else:
                valid += run
        return str(self._tokenizer.decode(valid))

    def token_bytes(self, token: int) -> bytes:
        """Returns what a token adds in the middle of a text, which may be part of a character."""
        spelling = self._tokenizer.id_to_token(token) or ""
        if token in self._bytes:
            return bytes([self._bytes[token]])
        if spelling in self.added_tokens:
            return spelling.encode()
        if self._is_byte_level and all(character in _BYTE_LEVEL for character in spelling):
            return bytes(_BYTE_LEVEL[character] for character in spelling)
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def encode(self, prompt: str) -> list[int]:
        """Tokenizes a raw prompt, in which the spelling of a special token means that token."""
        if not prompt:
            raise ValueError("the prompt is empty")
        _require_unicode(prompt)
        if self._infilling and FILL in prompt:
            return self._infilling.encode(prompt)
        return list(self._tokenizer.encode_batch([prompt])[0].ids)  # unlike `encode`, it releases the GIL

    def encode_chat(
        self,
        messages: Iterable[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Tokenizes a chat through its template. Special tokens in any of the arguments are plain text."""
        plain = map_strings(plain_messages(messages), _require_unicode)
        chat = self._tool_chat if tools else self._chat
        if chat is None:
            raise ValueError("this model has no chat template, so it takes a plain prompt and no messages")
        if not plain or (plain[-1]["role"] == "user" and not plain[-1].get("content")):
            raise ValueError("the prompt is empty")
        tools, arguments = map_strings([list(tools or ()) or None, template_args or {}], _require_unicode)
        return chat.encode([with_reasoning_aliases(message) for message in plain], tools, arguments)

    def _other_controls(self, files: ModelFiles, template: str) -> Collection[str] | None:
        """Returns the non-special added tokens, such as `<tool_call>`, that messages may not hold."""
        config = files.config("tokenizer_config.json")
        if not config.get("sanitize_control_tokens", bool, False):
            return None
        added = (token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        in_template = [text for text in added if text in template and not text.isspace()]
        return config.get("chat_control_tokens", list, in_template)

    def _read_eos_ids(self, files: ModelFiles) -> frozenset[int]:
        """Returns the end-of-sequence ids of all the config files together, since they often disagree."""
        configs = (
            files.config("config.json"),
            files.config("generation_config.json"),
            files.config("genai_config.json").section("model"),
        )
        ids = {token for config in configs for token in _eos_ids(config)}
        stated = special_tokens(files, defaults={})[0].get("eos_token")
        named = self._tokenizer.token_to_id(stated.content) if stated else None
        return frozenset(ids if named is None else ids | {named})


def _eos_ids(config: JsonConfig) -> list[int]:
    given = config.values.get("eos_token_id")
    listed = given if isinstance(given, list) else [] if given is None else [given]
    return [JsonConfig(config.path, {"eos_token_id": token}).get("eos_token_id", int) for token in listed]


def _require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode: it holds {text[error.start]!r}") from None
    return str.__str__(text)
