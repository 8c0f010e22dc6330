import re

import numpy as np
import pytest

from gpurt.backends.cuda.driver import compiler, modules
from gpurt.backends.cuda.kernel import CudaKernel
from tests.robustness.damage import DAMAGE, damage_all
from tests.support import CUDA, assert_same, parse_model, run

SOURCE = CudaKernel.of("indexing/iota.cu", "iota", THREADS=256).source
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The sources that reach NVRTC, from an empty cache."""
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path))
    sources, original = [], compiler.compile_source
    monkeypatch.setattr(
        compiler, "compile_source", lambda *arguments: sources.append(arguments) or original(*arguments)
    )
    return sources


def test_a_cubin_is_built_once_for_each_architecture(compilations, tmp_path):
    cubins = [compiler.cached_cubin(SOURCE, architecture) for architecture in (80, 90, 80, 90)]
    assert cubins[:2] == cubins[2:] and cubins[0] != cubins[1]
    assert len(compilations) == len([path for path in tmp_path.rglob("*") if path.is_file()]) == 2


def test_the_log_is_whole_each_time():
    """Where there is a driver, NVRTC would serve the second build from its own cache, with no log."""
    for _ in range(2):
        assert "0 bytes spill stores" in compiler.compile_source(SOURCE, 90).log


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_rebuilt(compilations, tmp_path, kind):
    cubin = compiler.cached_cubin(SOURCE, 90)
    damage_all(tmp_path / "kernels", kind)
    assert compiler.cached_cubin(SOURCE, 90) == compiler.cached_cubin(SOURCE, 90) == cubin
    assert len(compilations) == 2


def test_sessions_work_where_nothing_is_writable(compilations, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path / "file/cache"))
    monkeypatch.setattr(modules, "_modules", {})
    model = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert_same(run(model, {"x": np.float32([1, 2])}, CUDA), [np.float32([-1, -2])])
    assert len(compilations) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.sample), "bfloat16", "float"])
def test_the_general_kernels_build_for_every_architecture(monkeypatch, dtype):
    sources, original = set(), modules.load
    monkeypatch.setattr(
        modules,
        "load",
        lambda kernels, *rest: sources.update(k.source for k in kernels) or original(kernels, *rest),
    )
    model = parse_model(f"""g (float[4, 8] x, int64[2] i, {dtype}[8] unused)
        => (float[1, 8] y) <int64[1] zero = {{0}}> {{
        a = CastLike(x, unused)  b = Gather(a, i)  c = Softmax(b)  w = ReduceMax(c, zero)
        d = LayerNormalization(b, w)  e = Gelu(d)
        f = CumSum(e, zero)  g = ReduceSum(f, zero)  y = Cast<to=1>(g)
    }}""")
    unused = np.zeros(8, {"float": "float32"}.get(dtype, dtype))
    run(model, {"x": np.ones((4, 8), np.float32), "i": np.array([0, 1]), "unused": unused}, CUDA)
    files = {re.findall(r'#include "(.*)"', source)[-1] for source in sources}
    assert files == {
        "indexing/gather.cu",
        "elementwise/map.cu",
        "norms/layer_norm.cu",
        "reductions/reduce.cu",
        "reductions/scan.cu",
        "norms/softmax.cu",
    }
    for architecture in ARCHITECTURES:
        assert all(compiler.cached_cubin(source, architecture) for source in (*sources, SOURCE))
