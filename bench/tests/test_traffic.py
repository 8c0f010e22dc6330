import numpy as np
import onnx

from bench import traffic
from tests.spatial.networks import Net


def test_a_needless_pass_ranks_first(tmp_path, capsys):
    net = Net(np.float16)
    model = net.model((None, 8, 100, 100), net.conv(net("Tanh", "x"), 8, 8))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, tmp_path / "tiny.onnx")
    traffic.main([str(tmp_path / "tiny.onnx"), "--dim", "batch=5", "--top", "1"])
    total, worst = capsys.readouterr().out.splitlines()
    assert total == "tiny: 2 kernels move 3.2 MB, 2.00 times the least"
    assert "1.60 MB of   0.00  map: Tanh" in worst
