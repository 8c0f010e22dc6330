import numpy as np
import onnx

from bench import traffic
from tests.support import parse_model


def test_a_needless_pass_ranks_first(tmp_path, capsys):
    model = parse_model("""g (float16[batch, 8, 100, 100] x) => (float16[batch, 8, 100, 100] y) {
        t = Tanh(x)  y = Conv<pads=[1, 1, 1, 1]>(t, w)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 8, 3, 3), np.float16), "w"))
    onnx.save(model, tmp_path / "tiny.onnx")
    traffic.main([str(tmp_path / "tiny.onnx"), "--dim", "batch=5", "--top", "1"])
    total, worst = capsys.readouterr().out.splitlines()
    assert total == "tiny: 2 kernels move 3.2 MB, 2.00 times the least"
    assert "1.60 MB of   0.00  map: Tanh" in worst
