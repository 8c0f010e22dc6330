"""Code Llama's infilling: `before<FILL_ME>after` asks for the code between the two."""

import copy
from collections.abc import Mapping
from functools import cached_property

from tokenizers import Tokenizer, normalizers, processors

FILL = "<FILL_ME>"
INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": FILL,
}


class InfillingEncoder:
    """Encodes a prompt with a gap as `<PRE> before <SUF> after <MID>`, which the model then continues."""

    def __init__(self, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self._tokenizer = tokenizer
        self._named = named_tokens

    def encode(self, prompt: str) -> list[int]:
        prefix, *suffixes = prompt.split(FILL)
        if len(suffixes) != 1:
            raise ValueError(f"the prompt holds {FILL} {len(suffixes)} times, and the model fills one gap")
        if not suffixes[0]:  # plain completion
            return list(self._tokenizer.encode(prefix).ids)
        return list(self._pair_tokenizer.encode(f" {prefix}", suffixes[0]).ids)

    @cached_property
    def _pair_tokenizer(self) -> Tokenizer:
        for name in ("prefix_token", "suffix_token", "middle_token"):
            if self._named.get(name) != INFILLING_TOKENS[name]:
                raise ValueError(
                    f"the prompt holds {FILL}, but this model cannot infill: its tokenizer's {name} is "
                    f"{self._named.get(name)!r}, not {INFILLING_TOKENS[name]!r}"
                )
        ids = {name: self._tokenizer.token_to_id(text) for name, text in self._named.items()}
        layout = ["bos_token"] if "bos_token" in ids else []
        layout += ["prefix_token", "$A", "suffix_token", "$B", "middle_token"]
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = self._tokenizer.encode_special_tokens  # a copy forgets it
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.post_processor = processors.TemplateProcessing("$A", layout, list(ids.items()))
        return tokenizer
