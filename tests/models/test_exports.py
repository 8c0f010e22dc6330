"""Real models against onnxruntime, at several shapes in one session. On CUDA no node falls to the CPU.

Each test gets `small` on the emulator, which is a thousand times slower than numpy.
"""

import numpy as np
import pytest

from tests import emulator
from tests.support import CPU, CUDA, assert_same, oracle_session, session, zoo

pytestmark = pytest.mark.models

ON_CUDA = pytest.param(CUDA, id="cuda")
SAMPLED_ON_CPU = pytest.param(CPU, id="cpu", marks=pytest.mark.sample)
SAMPLED = [SAMPLED_ON_CPU, pytest.param(CUDA, id="cuda", marks=pytest.mark.sample)]


@pytest.fixture
def small(provider):
    return provider == CUDA and emulator.installed()


class Pair:
    """One model on gpurt and on onnxruntime."""

    def __init__(self, path, provider, atol):
        self.ours, self._oracle, self._atol = session(path, provider), oracle_session(path), atol

    def run(self, feeds):
        """gpurt's outputs by name, once they agree with onnxruntime's."""
        outputs = self.ours.run(None, feeds)
        assert_same(outputs, self._oracle.run(None, feeds), rtol=1e-4, atol=self._atol)
        return {each.name: output for each, output in zip(self.ours.get_outputs(), outputs, strict=True)}

    def empty_caches(self, batch):
        caches = [each for each in self.ours.get_inputs() if each.name.startswith("past_key_values")]
        return {each.name: np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32) for each in caches}


def next_caches(outputs):
    return {
        name.replace("present", "past_key_values"): value
        for name, value in outputs.items()
        if name.startswith("present")
    }


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def stripes(batch, height, width):
    """Dark strokes on white, enough like text that the detector and the reader respond."""
    rows, columns = np.ogrid[:height, :width]
    is_ink = (
        (rows % 32 > 8) & (rows % 32 < 24) & ((columns % 12 < 3) | (rows % 32 == 16) & (columns % 24 < 12))
    )
    return np.where(is_ink, -0.9, 0.9).astype(np.float32) + noise(batch, 3, height, width) / 10


@pytest.mark.parametrize("provider", [SAMPLED_ON_CPU, ON_CUDA])
def test_resnet(provider, small):
    model = Pair(zoo.resnet(), provider, atol=2e-4)
    for shape in (
        [(1, 3, 32, 32), (2, 3, 17, 40)] if small else [(1, 3, 224, 224), (2, 3, 97, 64), (3, 3, 50, 75)]
    ):
        model.run({"pixel_values": noise(*shape)})


def test_vit(provider, small):
    model = Pair(zoo.vit(), provider, atol=2e-4)
    for batch in [1] if small else [1, 2]:  # its position embeddings fix the size of the image
        model.run({"pixel_values": noise(batch, 3, 224, 224)})


def test_gpt2(provider, small):
    model = Pair(zoo.gpt2(), provider, atol=5e-4)
    rng = np.random.default_rng(0)
    for batch, length, steps in [(1, 3, 3)] if small else [(1, 7, 4), (3, 20, 3)]:
        ids, caches, seen = rng.integers(0, 50_000, (batch, length)), model.empty_caches(batch), 0
        for _ in range(steps):
            positions = np.tile(np.arange(seen, seen := seen + ids.shape[1]), (batch, 1))
            mask = np.ones((batch, seen), np.int64)
            outputs = model.run(
                {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **caches}
            )
            ids, caches = outputs["logits"][:, -1:].argmax(-1), next_caches(outputs)


def test_whisper_encoder(provider, small):
    model = Pair(zoo.whisper("encoder_model"), provider, atol=2e-3)
    for batch in [1] if small else [1, 2]:  # it always hears thirty seconds
        model.run({"input_features": noise(batch, 80, 3000)})


def test_whisper_merged_decoder(provider, small):
    model = Pair(zoo.whisper("decoder_model_merged"), provider, atol=5e-4)
    start_of_english_transcript = [50258, 50259, 50359, 50363]
    for batch, frames, steps in [(1, 20, 3)] if small else [(1, 1500, 4), (2, 77, 3)]:
        ids, caches = np.array([start_of_english_transcript] * batch), model.empty_caches(batch)
        heard = {"encoder_hidden_states": noise(batch, frames, 384)}
        for step in range(steps):
            outputs = model.run(
                {"input_ids": ids, "use_cache_branch": np.array([step > 0]), **heard, **caches}
            )
            ids = outputs["logits"][:, -1:].argmax(-1)
            # The cached branch gives placeholders for the encoder's caches, which do not change.
            caches |= {name: x for name, x in next_caches(outputs).items() if "decoder" in name or step == 0}


@pytest.mark.parametrize("provider", [SAMPLED_ON_CPU, ON_CUDA])
def test_piper(provider, small):
    model = Pair(zoo.piper(), provider, atol=2e-4)
    hello = [1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]
    without_noise = np.float32([0, 1, 0])
    lengths = set()
    for ids in [hello[:3], hello[:5]] if small else [hello, hello[:7], hello * 3]:
        feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": without_noise}
        lengths.add(model.run(feeds)["output"].size)
    assert len(lengths) > 1


@pytest.mark.parametrize("provider", SAMPLED)
def test_silero_vad(provider):
    model = Pair(zoo.silero_vad(), provider, atol=5e-5)
    for batch, rate, samples in [(1, 16_000, 576), (3, 8_000, 288), (2, 16_000, 576)]:
        state = np.zeros((2, batch, 128), np.float32)
        for chunk in noise(3, batch, samples) * np.sin(np.arange(samples, dtype=np.float32) / 9):
            state = model.run({"input": chunk, "state": state, "sr": np.array(rate)})["stateN"]


@pytest.mark.parametrize("provider", [SAMPLED_ON_CPU, ON_CUDA])
@pytest.mark.parametrize(
    ("stage", "shapes", "small_shapes"),
    [
        ("det", [(1, 96, 160), (2, 64, 96), (1, 320, 224)], [(1, 32, 64), (1, 64, 32)]),
        ("cls", [(1, 48, 192), (3, 48, 192), (2, 48, 100)], [(1, 48, 64), (2, 48, 40)]),
        ("rec", [(1, 48, 320), (3, 48, 100), (2, 48, 171)], [(1, 48, 16), (1, 48, 40)]),
    ],
    ids=["det", "cls", "rec"],
)
def test_pp_ocr(provider, small, stage, shapes, small_shapes):
    model = Pair(zoo.pp_ocr(stage), provider, atol=1e-4)
    for shape in small_shapes if small else shapes:
        model.run({"x": stripes(*shape)})
    alphabet = model.ours.get_modelmeta().custom_metadata_map.get("character")
    assert stage != "rec" or len(alphabet) > 10_000
