"""Every way of sharing out a call is right, and the first guesses keep an H100 busy."""

from unittest import mock

import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda import lowering as cuda_lowering
from gpurt.backends.cuda.ops.attention.decode import DecodeConfig, decode_kernel
from gpurt.backends.cuda.ops.attention.problem import HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.warp_prefill import LARGE, LARGE_SPLIT, MEDIUM, SMALL, MmaPrefill
from gpurt.backends.cuda.steps import Launch
from gpurt.backends.cuda.target import CudaTarget
from tests import emulator, support
from tests.attention import test_dense as dense
from tests.attention.caches import INT8, quantized, sliding
from tests.builds import Lowered
from tests.emulator import processes
from tests.sass import opcodes
from tests.support import CUDA
from tests.support.attention_cases import (
    BFLOAT16,
    BOTH,
    FLOAT16,
    FLOAT32,
    LAYOUTS,
    TOLERANCES,
    make_case,
    random_case,
)

H100 = CudaTarget("H100", 90, 132, 227 << 10)
LLAMA_8B = {"dtype": FLOAT16, "heads": (32, 8), "size": 128, "pairs": 64, "packed": True}
DECODE_CONFIGS = (
    DecodeConfig(),
    DecodeConfig(oversubscription=2),
)
TF32_TOLERANCE = TOLERANCES[FLOAT16]  # they have the same digits
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def with_tf32(model, config=()):
    options = gpurt.SessionOptions()
    options.config.update(config)
    return gpurt.InferenceSession(model.SerializeToString(), options, [(CUDA, {"use_tf32": "1"})])


def measured(run):
    with emulator.measure() as measurement:
        run()
    return [launch for launch in measurement.launches if launch.name.startswith("attention")]


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, LARGE_SPLIT, MEDIUM], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "size", "layout"),
    [pytest.param(FLOAT16, 128, "BNHS", marks=pytest.mark.sample), (FLOAT32, 48, "BNSH")],
    ids=str,
)
def test_several_tokens_on_a_cache(force, config, dtype, size, layout):
    taken, fixed = force(config), {"dtype": dtype, "size": size, "layout": layout}
    make_case([700], 9, capacity=777, shared=BOTH, sinks=True, pairs=16, **fixed).verify(CUDA)
    make_case([900, 70, 640], 70, counts=[70, 70, 0], capacity=960, heads=(3, 1), **fixed).verify(CUDA)
    make_case([1000], 40, local_window_size=650, heads=(2, 1), **fixed).verify(CUDA)
    make_case([150, 33], 150, **fixed).verify(CUDA)
    for seed in range(4):
        random_case(seed, **fixed).verify(CUDA)
    assert taken


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, LARGE_SPLIT, MEDIUM], ids=repr)
def test_several_tokens_on_a_sliding_quantized_cache(force, config):
    force(config)
    case = make_case([1500], 30, dtype=FLOAT16, capacity=1500, shared=BOTH, layout="BNHS")
    quantized(sliding(case, 700, 690), INT8).verify(CUDA)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, LARGE_SPLIT, MEDIUM, SMALL], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [pytest.param(FLOAT16, 64, marks=pytest.mark.sample), (BFLOAT16, 32), (FLOAT32, 40)],
    ids=str,
)
def test_several_tokens_with_no_cache(force, config, dtype, size):
    taken = force(config)
    for seed in range(8):
        inputs, attributes = dense.random_call(seed, dtype, size)
        dense.verify(CUDA, *inputs, **attributes)
    query, key, value, mask = dense.normals(
        0, dtype, (2, 2, 20, size), *[(2, 1, 701, size)] * 2, (2, 1, 1, 701)
    )
    mask[0, ..., :400] = mask[1, ..., 90:] = -np.inf  # so that whole parts see nothing
    dense.verify(CUDA, query, key, value, mask)
    assert taken


@pytest.mark.emulated
@pytest.mark.sweep
@each_layout
@pytest.mark.parametrize("config", DECODE_CONFIGS, ids=repr)
def test_one_token(force, config, layout):
    taken, fixed = force(config), {"dtype": FLOAT16, "layout": layout, "shared": BOTH}
    make_case([8300, 1, 70], capacity=8301, heads=(4, 1), **fixed).verify(CUDA)
    sliding(make_case([9000], capacity=9000, heads=(2, 1), **fixed), 8200, 8200).verify(CUDA)
    assert len(taken) == 2


@pytest.mark.emulated
@pytest.mark.parametrize("scale", [-0.3, 0.0, 1e-30, 30.0])
@pytest.mark.parametrize("spread", [1, 3000])
def test_a_folded_scale_is_right_at_any_size_and_sign(scale, spread):
    """The last keys repeat the first, so that a later tile ties with the row max."""
    query, key, value = dense.normals(1, FLOAT32, (1, 1, 9, 64), (1, 1, 320, 64), (1, 1, 640, 64))
    query, key = (np.round(2 * x) * 2 ** int(np.log2(spread) / 2) for x in (query, key))  # for exact scores
    inputs = (x.astype(FLOAT16) for x in (query, np.tile(key, (2, 1)), value))
    dense.verify(CUDA, *inputs, scale=scale or 1e-45)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, MEDIUM, SMALL], ids=repr)
def test_float32_is_rounded_to_tf32_only_if_asked(force, config):
    force(config)
    inputs = dense.normals(0, FLOAT32, (2, 4, 70, 40), *[(2, 2, 150, 40)] * 2, (2, 1, 1, 150))
    session = with_tf32(dense.attention(*inputs)[0])
    (exact,) = measured(lambda: dense.verify(CUDA, *inputs, tolerance=2e-6))
    (rounded,) = measured(lambda: dense.verify(CUDA, *inputs, session=session, tolerance=TF32_TOLERANCE))
    assert 0 < rounded.mma_instructions < exact.mma_instructions / 2  # 3xTF32 takes three for one


@pytest.mark.emulated
@pytest.mark.sweep
@each_layout
def test_a_float32_cache_takes_tensor_cores_if_asked(layout):
    case = make_case([150], 70, layout=layout, size=128)
    session = with_tf32(case.model(), case.config)
    with mock.patch.dict(TOLERANCES, {FLOAT32: TF32_TOLERANCE}):
        assert measured(lambda: case.check(case.run(session)))[-1].mma_instructions


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, MEDIUM, SMALL], ids=repr)
@pytest.mark.parametrize(("rows", "keys"), [(1, 200), (1, 201), (70, 200), (70, 201)])
def test_a_mask_that_is_nearly_all_zeros(force, config, rows, keys):
    force(config)
    mask = np.zeros((2, 1, rows, keys), FLOAT16)
    mask[0, 0, -1, 63], mask[0, 0, 0, 128], mask[1, ..., 150:] = 4, 5, np.finfo(FLOAT16).min
    dense.verify(CUDA, *dense.normals(0, FLOAT16, (2, 2, 70, 64), *[(2, 2, keys, 64)] * 2), mask)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.sample
def test_a_gpu_with_no_asynchronous_copies():
    code = """if True:
        from tests.attention import test_dense as dense
        from tests.support.attention_cases import FLOAT16, make_case
        from tests.support import CUDA
        make_case([701], 70, dtype=FLOAT16, size=128, layout="BNHS").verify(CUDA)
        for batch, width in [(1, 20), (45, 130)]:  # for the smallest blocks and the largest
            shapes = (batch, 1, width, 32), *[(batch, 1, 130, 32)] * 2, (batch, 1, 1, 130)
            dense.verify(CUDA, *dense.normals(0, FLOAT16, *shapes))
    """
    result = processes.run_on("--arch sm_75", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.emulated
def test_split_keys_sum_in_one_order():
    """The emulator runs the blocks of each launch in another order."""
    case = make_case([2000], 5, dtype=FLOAT16, capacity=2048)
    session = case.session(CUDA)
    first, *others = (case.run(session) for _ in range(4))
    case.check(first)
    assert all(np.array_equal(first[0], other[0]) for other in others)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.sample
def test_a_causal_mask_halves_the_arithmetic_and_the_reads(force):
    force(LARGE)
    inputs = dense.normals(0, FLOAT16, *[(1, 1, 1024, 128)] * 3)
    (full,) = measured(lambda: dense.verify(CUDA, *inputs))
    (causal,) = measured(lambda: dense.verify(CUDA, *inputs, is_causal=1))
    (short,) = measured(lambda: dense.verify(CUDA, *inputs, None, None, None, np.array([128])))
    assert full.mma_instructions == 2 * 1024 * 1024 * 128 / (16 * 8 * 16)
    assert causal.mma_instructions == full.mma_instructions * (1 / 2 + 1 / 32)
    assert causal.bytes_loaded < 0.62 * full.bytes_loaded
    assert short.mma_instructions == full.mma_instructions / 8
    assert not full.conflicts and not causal.conflicts


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, MEDIUM, SMALL], ids=repr)
@pytest.mark.parametrize(("dtype", "size"), [(FLOAT16, 32), (FLOAT16, 64), (FLOAT32, 40)], ids=str)
def test_encoders_have_no_bank_conflicts_in_their_loops(force, config, dtype, size):
    force(config)

    def conflicts(keys):
        inputs = dense.normals(0, dtype, (1, 2, 20, size), *[(1, 2, keys, size)] * 2, (1, 1, 1, keys))
        session = with_tf32(dense.attention(*inputs)[0])
        (launch,) = measured(lambda: dense.verify(CUDA, *inputs, session=session, tolerance=TF32_TOLERANCE))
        return launch.bank_conflicts

    assert conflicts(20) == conflicts(260)


@pytest.mark.emulated
@pytest.mark.sweep
@each_layout
@pytest.mark.parametrize(("width", "config"), [(1, None), (40, LARGE), (40, MEDIUM)], ids=repr)
def test_decoders_have_no_bank_conflicts_in_their_loops(force, layout, width, config):
    """A block's first and last steps have a few. More tiles for each block add none."""
    force(config or DECODE_CONFIGS[0])

    def conflicts(held):
        case = make_case([held] * (9 if width == 1 else 1), width, capacity=512, shared=BOTH,
                         layout=layout, **LLAMA_8B)  # fmt: skip
        return measured(lambda: case.verify(CUDA))[-1].bank_conflicts

    assert conflicts(64) == conflicts(512)


def launches_on_h100(model, feeds, config=None):
    lower = cuda_lowering.lower

    def stop(plan, _):
        raise Lowered(lower(plan, H100).steps)

    with mock.patch.object(cuda_lowering, "lower", stop), pytest.raises(Lowered) as lowered:
        support.session(model, CUDA, config).run(None, feeds)
    return [step for step in lowered.value.args[0] if isinstance(step, Launch)]


@pytest.mark.emulated
@pytest.mark.parametrize(("held", "width"), [(4096, 4096), (512, 512), (8192, 512), (8192, 8), (32768, 1)])
def test_grids_fill_an_h100_at_8b_shapes(held, width):
    case = make_case([held], width, **LLAMA_8B | {"heads": (4, 1)})
    wide = {
        name: np.zeros_like(x, shape=(1, 8, *x.shape[2:]))
        for name, x in case.inputs.items()
        if "past" in name
    }
    query = np.zeros((1, width, 48 * 128), FLOAT16)
    case = case.changed(query=query, num_heads=32, kv_num_heads=8, **wide)
    assert launches_on_h100(case.model(), case.feeds())[-1].grid[0] >= 128  # one wave, with four to spare


@pytest.mark.emulated
@pytest.mark.parametrize(("batch", "blocks"), [(1, 96), (4, 96), (8, 96), (32, 132)])
def test_grids_of_bert(batch, blocks):
    """One sequence has only 96 pieces of the 16 rows that tensor cores take."""
    model, feeds = dense.attention(*[np.zeros((batch, 12, 128, 64), FLOAT16)] * 3)
    assert launches_on_h100(model, feeds)[0].grid == (blocks,)


@pytest.mark.parametrize("transposed", [False, True])
def test_decode_keeps_enough_bytes_in_flight(transposed):
    """32 KB for each multiprocessor saturates an H100's memory. One tile travels while another is used."""
    tiling = decode_kernel(HeadFormat(FLOAT16, 128, KvCache.FULL, transposed), H100, 4)
    assert 2 * tiling.tile_keys * 128 * 2 >= 32 << 10
    assert "STAGES = 2;" in tiling.kernel.source


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "transposed"), [(80, False), pytest.param(90, True, marks=pytest.mark.sample)]
)
def test_the_machine_code_copies_16_bytes_asynchronously(architecture, transposed):
    heads = HeadFormat(FLOAT16, 128, KvCache.FULL, transposed)
    for tiling, mmas in [(MmaPrefill().kernel(heads, H100, LARGE), 256), (decode_kernel(heads, H100, 4), 32)]:
        sass = opcodes(tiling.kernel.source, architecture)
        copies = [each for each in sass if each.startswith("LDGSTS")]
        assert copies and all(".128" in each for each in copies)
        assert sum(each.startswith("HMMA.16816") for each in sass) == mmas
        assert not any(each.startswith(("LDL", "STL")) for each in sass)
