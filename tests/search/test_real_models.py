"""Published models in a search node give onnxruntime's tokens."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from tests.search import graphs
from tests.search.cases import SCORED
from tests.support import CPU, assert_same, oracle_session, session, zoo

pytestmark = pytest.mark.models

WHISPER = "openai/whisper-tiny"
ENGLISH_TRANSCRIPT, NO_TIMESTAMPS = [50258, 50259, 50359], 50363
BEAMS = {"min_length": 0, "num_beams": 4, "num_return_sequences": 2, "length_penalty": 1.0}


def tokenizer_of(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def checkpoint(name, *sizes):
    return graphs.Checkpoint(*sizes, weights=load_file(hf_hub_download(name, "model.safetensors")))


def left_padded(tokenizer, texts, pad):
    rows = [tokenizer.encode(text).ids for text in texts]
    return [[pad] * (max(map(len, rows)) - len(row)) + row for row in rows]


def checked_run(model, feeds, atol=1e-3):
    expected = oracle_session(model).run(None, feeds)
    actual = session(model, CPU).run(None, feeds)
    assert_same(actual, expected, atol=atol)
    return actual


@pytest.fixture(scope="module")
def features():
    """Whisper's input for a synthesised "Hello world. How are you today?"."""
    from transformers import WhisperFeatureExtractor

    voice = zoo.piper()
    config = json.loads(Path(zoo.piper("onnx.json")).read_text())
    sounds = "^həlˈoʊ wˈɜːld. hˈaʊ ɑːɹ juː tədˈeɪ?$"  # noqa: RUF001
    ids = [each for sound in sounds for each in (*config["phoneme_id_map"][sound], 0)]
    feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
    audio = oracle_session(voice).run(None, feeds)[0].ravel()
    times = np.arange(0, len(audio), config["audio"]["sample_rate"] / 16000)
    resampled = np.interp(times, np.arange(len(audio)), audio)
    return WhisperFeatureExtractor()(resampled, sampling_rate=16000, return_tensors="np").input_features


def test_gpt2():
    name, end = "distilbert/distilgpt2", 50256
    c, tokenizer = checkpoint(name, 50257, 768, 12, 6), tokenizer_of(name)
    prompts = left_padded(tokenizer, ["The capital of the United States is", "I enjoy walking"], end)
    feeds = graphs.as_feeds(input_ids=prompts, max_length=24, repetition_penalty=1.1, **BEAMS)
    attributes = {"eos_token_id": end, "pad_token_id": end, "no_repeat_ngram_size": 3}
    sequences, _ = checked_run(
        graphs.search_model("BeamSearch", c, feeds, SCORED, decoder=graphs.gpt2(c), **attributes), feeds
    )
    assert len(tokenizer.decode(sequences[0, 0].tolist()).split()) > 12


def test_t5():
    name = "google-t5/t5-small"
    c, tokenizer = checkpoint(name, 32128, 512, 8, 6), tokenizer_of(name)
    texts = [
        "translate English to German: The house is wonderful.",
        "translate English to French: Thank you.",
    ]
    feeds = graphs.as_feeds(input_ids=left_padded(tokenizer, texts, 0), max_length=24, **BEAMS)
    subgraphs = {"encoder": graphs.t5_encoder(c, runs_prompt=False), "decoder": graphs.t5_decoder(c)}
    attributes = {"model_type": 1, "eos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": 0}
    sequences, _ = checked_run(
        graphs.search_model("BeamSearch", c, feeds, SCORED, **subgraphs, **attributes), feeds
    )
    assert tokenizer.decode(sequences[0, 0].tolist()) == "Das Haus ist wunderbar."


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_whisper_from_onnxruntimes_converter(features, has_timestamps):
    prompt = ENGLISH_TRANSCRIPT + [NO_TIMESTAMPS] * (not has_timestamps)
    inputs = {
        "decoder_input_ids": [prompt],
        "logits_processor": int(has_timestamps),
        "repetition_penalty": 1.0,
    }
    feeds = graphs.as_feeds(input_features=features, max_length=32, **inputs, **BEAMS)
    sequences, _ = checked_run(zoo.whisper_with_beam_search(), feeds)
    assert "how are you today" in tokenizer_of(WHISPER).decode(sequences[0, 0].tolist()).lower()
    assert (sequences[0, 0] > NO_TIMESTAMPS).any() == has_timestamps


def test_whisper_from_the_model_builder(features):
    """Its folder has an encoder and a decoder, and leaves the search to the caller."""
    folder = zoo.builder_folder("fp32", "cpu", WHISPER, "whisper-tiny")
    encoder, decoder = (session(folder / name, CPU) for name in ("encoder.onnx", "decoder.onnx"))
    oracle = oracle_session(folder / "decoder.onnx")

    def pasts(runner, outputs):
        names = (each.name.replace("present", "past") for each in runner.get_outputs())
        return {name: x for name, x in zip(names, outputs, strict=True) if name.startswith("past")}

    outputs = encoder.run(None, {"audio_features": features})
    assert_same(
        outputs, oracle_session(folder / "encoder.onnx").run(None, {"audio_features": features}), atol=2e-3
    )
    feeds = pasts(encoder, outputs)
    feeds |= {name.replace("cross", "self"): x[:, :, :0] for name, x in feeds.items()}
    new, tokens = [*ENGLISH_TRANSCRIPT, NO_TIMESTAMPS], []
    for _ in range(8):
        feeds["input_ids"] = np.int32([new])
        outputs = decoder.run(None, feeds)
        assert_same(outputs, oracle.run(None, feeds), atol=5e-4)
        feeds |= pasts(decoder, outputs)
        new = [int(outputs[0][0, -1].argmax())]
        tokens += new
    assert "how are you today" in tokenizer_of(WHISPER).decode(tokens).lower()
