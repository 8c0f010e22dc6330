"""Published models, as they were exported."""

import numpy as np
import pytest

from tests import emulator
from tests.exports.graphs import Checked
from tests.models.test_minilm import feeds
from tests.spatial.networks import lowered
from tests.support import CPU, CUDA, zoo

pytestmark = pytest.mark.models

MINILM_LAYERS, BERT_LAYERS = 6, 12


def requests():
    rng = np.random.default_rng(0)
    return (feeds(rng.integers(1000, 20000, (len(each), each[0])), each) for each in ([4], [11, 3, 0]))


@pytest.mark.sample
def test_minilm_is_fused_on_numpy():
    model = Checked(zoo.minilm(), CPU, 1e-4)
    for request in requests():
        steps = model.run(request)
        assert (model.attentions, steps["normalize"], steps["softmax"]) == (
            MINILM_LAYERS,
            2 * MINILM_LAYERS + 1,
            0,
        )


@pytest.mark.emulated
@pytest.mark.parametrize(("path", "layers"), [(zoo.minilm, MINILM_LAYERS), (zoo.bert_base, BERT_LAYERS)])
def test_an_encoder_takes_8_kernels_a_layer_and_6_more(path, layers, record_property):
    model = Checked(path(), CUDA, 1e-4)
    for request in requests():
        with emulator.measure() as run:
            model.run(request)
        record_property(f"kernels at {request['input_ids'].shape}", run.kernel_launches)
        assert run.kernel_launches <= 8 * layers + 6


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("options", [{}, {"use_tf32": "1"}, {"use_float16": "1"}], ids=str)
def test_bert_base_takes_no_more_at_the_sizes_that_are_timed(options, batch, record_property):
    lowering = lowered(
        zoo.bert_base(), feeds(np.ones((batch, 128), np.int64), [128] * batch), options=options
    )
    record_property("kernels", len(lowering.steps))
    assert len(lowering.steps) <= 8 * BERT_LAYERS + 6
