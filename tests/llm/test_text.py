import itertools

import numpy as np
import pytest
import tokenizers

from gpurt.llm.files import ModelFiles
from gpurt.llm.reply import ReplyBuilder
from gpurt.llm.settings import ReplySettings
from gpurt.llm.text import Detokenizer, StopFilter
from gpurt.llm.tokenizer import Tokenizer
from tests.llm.checkpoints import START, byte_tokenizer, write_tokenizer


def sentencepiece_tokenizer():
    vocabulary = ["<s>", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(vocabulary)}, [], byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def test_characters_come_out_whole():
    tokenizer = byte_tokenizer()
    detokenizer = Detokenizer(tokenizer.decode)
    pieces = [detokenizer.push(token) for token in tokenizer.encode("é日🙂!").ids]
    assert pieces == ["", "é", "", "", "日", "", "", "", "🙂", "!"]


def test_any_bytes_stream_as_they_decode_at_once():
    tokenizer, known_texts = byte_tokenizer(), {}
    for ids in np.random.default_rng(0).integers(0, 264, (200, 12)).tolist():
        detokenizer = Detokenizer(tokenizer.decode, known_texts=known_texts)
        assert "".join(map(detokenizer.push, ids)) + detokenizer.remainder() == tokenizer.decode(ids)


@pytest.mark.parametrize(
    "reply", [b"\x80" * 99, b"\xe2\x82" * 50 + b"\xac", "\ufffd".encode() * 33, b"\xc3" + bytes(99) + b"\xa9"]
)
def test_a_token_costs_the_same_however_long_the_prompt_or_the_invalid_text(reply):
    """A zero stands for an id that the tokenizer lacks, which has no text."""
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return bytes(filter(None, ids)).decode(errors="replace")

    detokenizer = Detokenizer(decode, b"prompt" * 99)
    text = "".join(map(detokenizer.push, reply)) + detokenizer.remainder()
    assert max(lengths) < 30 and text == decode(reply)


@pytest.mark.parametrize(
    ("context", "expected"),
    [([], "world worldé"), ([0, 1], " world worldé"), ([1] + [0] * 40, " world worldé")],
)
def test_sentencepiece_keeps_its_spaces(context, expected):
    detokenizer = Detokenizer(sentencepiece_tokenizer().decode, context)
    assert "".join(map(detokenizer.push, [2, 0, 2, 3 + 0xC3, 3 + 0xA9])) == expected


def test_a_remembered_text_is_not_used_at_the_start():
    decode, known_texts = sentencepiece_tokenizer().decode, {}
    for _ in range(2):
        assert "".join(map(Detokenizer(decode, (), known_texts).push, [2, 2, 2])) == "world world world"
    assert known_texts == {2: " world"}


def test_only_a_possible_stop_is_held_back():
    stops = StopFilter(["END"])
    assert [stops.push(piece) for piece in ["an E", "N", "VOY E", "ND of it"]] == ["an ", "", "ENVOY ", ""]
    assert stops.stopped


def test_a_stop_is_found_however_the_text_is_cut():
    text = "abaabaaabxab"
    for first, second in itertools.combinations(range(len(text)), 2):
        stops = StopFilter(["aaab", "bx"])
        pieces = [text[:first], text[first:second], text[second:]]
        assert "".join(stops.push(piece) for piece in pieces if not stops.stopped) == "abaab"


def test_fallback_bytes_stream_as_python_decodes_them(tmp_path):
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    tokenizer, alphabet = Tokenizer(ModelFiles(tmp_path)), list("añ€🙂".encode())
    for data in np.random.default_rng(0).choice(alphabet, (200, 8)).tolist():
        detokenizer = Detokenizer(tokenizer.decode)
        text = "".join(detokenizer.push(3 + byte) for byte in data) + detokenizer.remainder()
        assert text == bytes(data).decode(errors="replace")
    assert tokenizer.decode([3 + 0xC3, 300, 3 + 0xA9]) == "é"  # the logits may be wider than the vocabulary


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("<|start|>", "ok", 3), ("k<|st", "o", 3), ("|>n", "ok", 4), ("kn", "okno", 5), ("o<", "okno", 5)],
)
def test_a_stop_string_sees_special_tokens(tmp_path, stop, text, count):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(ModelFiles(tmp_path))
    builder = ReplyBuilder([START], False, ReplySettings(stop=stop, max_tokens=5), tokenizer, 99)
    tokens = iter(tokenizer.encode("ok<|start|>no"))
    while not builder.reply.finish_reason:
        builder.advance(next(tokens))
    assert (builder.reply.text, len(builder.reply.tokens)) == (text, count)
