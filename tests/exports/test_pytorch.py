"""What PyTorch's exporters really write, against PyTorch itself."""

import functools

import numpy as np
import pytest

from tests.exports.graphs import Checked
from tests.support import CPU, CUDA, assert_same

pytestmark = pytest.mark.oracles

FAMILIES = ["bert", "llama", "gpt2", "vit"]
# TorchScript's float16 SDPA mixes types in one Add, which is not valid ONNX.
FORMS = [
    ("torchscript", "eager", "float32", 11),
    ("torchscript", "eager", "float16", 14),
    ("torchscript", "sdpa", "float32", 17),
    ("dynamo", "eager", "float16", 18),
    ("dynamo", "sdpa", "float32", 21),
    ("dynamo", "sdpa", "float16", 23),
]


@functools.cache
def exported(family, exporter, attention, dtype, opset):
    import torch

    from tests.exports.pytorch import Hidden

    module = Hidden(family, attention, getattr(torch, dtype))
    return module, module.export(opset, dynamo=exporter == "dynamo")


@pytest.mark.parametrize("provider", [CPU, CUDA])
@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_is_fused(family, form, provider):
    from tests.exports.pytorch import LAYERS

    module, model = exported(family, *form)
    ours = Checked(model, provider)
    tolerance = 1e-4 if form[2] == "float32" else 3e-2
    for lengths in ([5, 3], [19, 19, 2], [6]):
        feeds = module.feeds(lengths)
        outputs = ours.session.run(None, feeds)
        assert_same(outputs, [module.expected(feeds)], rtol=tolerance, atol=tolerance)
        steps = ours.steps
        assert ours.attentions == LAYERS, ours.notes
        assert not steps.keys() & {"softmax", "sum", "reduce_rows", "erf", "tanh", "negate"}, ours.notes
        if provider == CUDA and family == "bert":
            assert steps.total() <= 8 * LAYERS + 6


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("form", ["is_causal", "tril", "triu", "flags"])
def test_a_causal_mask_is_never_built(form, exporter):
    from tests.exports.pytorch import Causal

    ours = Checked(Causal(form).export(dynamo=exporter == "dynamo"))
    rng = np.random.default_rng(0)
    for length in (5, 19, 6):
        feeds = dict(zip("qkv", rng.standard_normal((3, 1, 2, length, 16), np.float32), strict=True))
        assert ours.run(feeds).keys() <= {"dense_attention", "permute"}
