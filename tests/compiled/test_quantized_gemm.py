"""A compiled model lists each shape of kernel that a quantized GEMM can choose."""

import pytest

from tests.compiled.support import embedded, load
from tests.gemm.layers import F16, Layer


@pytest.mark.sweep
def test_a_compiled_model_has_the_kernel_for_any_number_of_rows(forbid_nvrtc):
    layer = Layer(F16, 64, 1600, 4, residual=True)  # wide blocks fill the GPU with 1,000 rows
    model = layer.model()
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].dim_param = "rows"
    compiled = embedded(model)
    forbid_nvrtc()
    for rows in (1, 3, 8, 9, 17, 33, 1000, 1025):
        ours = load(compiled)
        layer.check(ours, rows)
        assert not ours.explain().plans[0].notes
