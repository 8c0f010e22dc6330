"""What decoding costs at the shapes of Llama-3.1-8B and Llama-3.2-1B on an H100, by counts."""

import dataclasses
import gc
import itertools
import math
import re
from unittest import mock

import pytest

from gpurt import dims
from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.runtime.layout import BufferLayout
from gpurt.backends.cuda.steps import Launch, weight_buffers
from gpurt.llm.writer import LLAMA_3_1_8B
from gpurt.llm.writer.onnx_file import DATA_FILE
from tests import emulator, sass
from tests.builds import target_of
from tests.emulator import ptxas
from tests.gemm import llamas
from tests.gemm.llamas import bind_cache, bind_tokens, lowered, write_hollow_model
from tests.support import CUDA, session
from tests.support.architectures import LLAMA_3_2_1B
from tests.variants import forcing

pytestmark = pytest.mark.emulated
SWEEP, SAMPLE = pytest.mark.sweep, pytest.mark.sample

LLAMAS = {"8B": LLAMA_3_1_8B, "1B": LLAMA_3_2_1B}
PRECISIONS = ("float16", "int4")
PROMPT, CAPACITY = 1024, 2048
MULTIPROCESSORS = 132


def cases(*params, plain=(), sample=()):
    return [
        pytest.param(*case, marks=[] if case in plain else [SWEEP, SAMPLE] if case in sample else SWEEP)
        for case in itertools.product(*params)
    ]


@pytest.fixture(autouse=True)
def free_weights():
    """A lowering's tensors and nodes refer to each other, and hold gigabytes of weights."""
    yield
    gc.collect()


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    written = {}

    def model(architecture, precision):
        if (key := (architecture, precision)) not in written:
            written[key] = write_hollow_model(tmp_path_factory.mktemp("hollow"), *key)
        return written[key]

    return model


def gemms(lowering):
    return [step for step in lowering.steps if isinstance(step, Launch) and "gem" in step.kernel.name]


def one_layer(hollow, precision, batch, tokens=1, architecture=90, name="8B"):
    model = dataclasses.replace(LLAMAS[name], layers=1, max_positions=CAPACITY)
    ours = session(hollow(model, precision), CUDA)
    return lowered(ours, bind_cache(ours, model, batch, CAPACITY)[0], batch, tokens, PROMPT, architecture)


def resources(launch, architecture):
    """The registers and the bytes of shared memory that a block takes, in the hardware's units."""
    log = compiler.compile_source(launch.kernel.source, architecture).log
    assert not ptxas.performance_warnings(log) and " 0 bytes stack frame" in log
    (registers,) = map(int, re.findall(r"(\d+) registers", log))
    shared = sum(map(int, re.findall(r"(\d+) bytes smem", log))) + launch.shared_bytes + 1024
    return dims.round_up(registers, 8) * dims.round_up(math.prod(launch.block), 64), dims.round_up(
        shared, 128
    )


@pytest.mark.parametrize(
    ("name", "precision"), cases(LLAMAS, PRECISIONS, plain=[("1B", "int4")], sample=[("8B", "int4")])
)
def test_the_kernels_and_the_memory_of_a_step_after_a_prompt(record_property, hollow, name, precision):
    architecture = LLAMAS[name]
    path = hollow(architecture, precision)
    # 1,024 rows of logits are a tenth of the smaller model, which therefore asks for the last row alone.
    config = {"session.last_position_outputs": "logits"} if name == "1B" else {}
    ours = session(path, CUDA, config | {"session.map_weight_files": "1"})  # a copy would fill the holes
    binding, cache = bind_cache(ours, architecture, 1, CAPACITY)
    prompt, step = lowered(ours, binding, 1, PROMPT, PROMPT), lowered(ours, binding, 1, 1, PROMPT + 1)
    assert all(isinstance(each, Launch) for each in step.steps)
    assert len(step.steps) <= 5 * architecture.layers + 6
    assert {launch.name for launch in gemms(step)} == {"gemv_bulk"}
    assert sum(each.is_dependent for each in step.steps) >= 0.9 * len(step.steps)

    stored = (path.parent / DATA_FILE).stat().st_size
    copies = {each.constant.key: each.nbytes for each in weight_buffers([*prompt.steps, *step.steps])}
    weight_bytes = sum(copies.values())
    assert weight_bytes <= 1.001 * stored  # so both, and a tied embedding, read one copy
    arena = max(BufferLayout(each, "cuda:0").arena_bytes for each in (prompt, step))
    memory = (weight_bytes + cache + arena) / (stored + cache)
    record_property("kernels beyond five a layer", len(step.steps) - 5 * architecture.layers)
    record_property("memory over weights and cache", round(memory, 3))
    assert 1 <= memory <= 1.1


@pytest.mark.parametrize(
    ("precision", "batch"), cases(PRECISIONS, [1, 4, 16, 32], plain=[("int4", 1), ("float16", 16)])
)
def test_every_gemm_fills_the_gpu(hollow, precision, batch):
    step = one_layer(hollow, precision, batch)
    assert len(gemms(step)) == 5
    assert len(step.steps) <= (5 + 6 if batch <= 8 else 7 + 6)  # with more rows the norms are kernels
    for launch in gemms(step):  # for wgmma, one wave that is nearly full beats two
        assert math.prod(launch.grid) >= MULTIPROCESSORS * (0.7 if launch.name == "wgmma_gemm" else 1)


@pytest.mark.parametrize(("architecture", "kernel"), [(80, "gemv"), (100, "gemv_bulk"), (120, "gemv_bulk")])
def test_other_gpus_overlap_their_kernels_if_they_can(hollow, architecture, kernel):
    step = one_layer(hollow, "int4", 1, architecture=architecture)
    assert {launch.name for launch in gemms(step)} == {kernel}
    assert {launch.is_dependent for launch in step.steps[1:]} == {architecture != 80}


def test_the_kernels_suit_an_h100_with_fewer_multiprocessors(hollow):
    """Or else a compiled model would fall back to the general GEMV there."""
    usual = one_layer(hollow, "int4", 1)
    with mock.patch.object(
        llamas, "target_of", lambda _: dataclasses.replace(target_of(90), multiprocessors=114)
    ):
        smaller = one_layer(hollow, "int4", 1)
    assert [each.kernel for each in gemms(smaller)] == [each.kernel for each in gemms(usual)]
    assert {each.grid for each in gemms(smaller)} == {(114, 1)}


@pytest.mark.parametrize(
    ("name", "precision", "batch", "architecture"),
    cases(LLAMAS, PRECISIONS, [1, 4, 8], [90], sample=[("8B", "int4", 1, 90)])
    + cases(["8B"], PRECISIONS, [1], [100, 120]),
)
def test_each_kernel_of_a_layer_fits_beside_the_next(hollow, name, precision, batch, architecture):
    step = one_layer(hollow, precision, batch, architecture=architecture, name=name)
    layer = step.steps[step.steps.index(gemms(step)[0]) :]
    if architecture == 120:  # attention takes most of its shared memory
        layer = gemms(step)
    shared_bytes = emulator.ARCHITECTURES[f"sm_{architecture}"].shared_bytes_per_multiprocessor
    for first, second in itertools.pairwise(resources(launch, architecture) for launch in layer):
        assert first[0] + second[0] <= 1 << 16 and first[1] + second[1] <= shared_bytes


@pytest.mark.parametrize("precision", [pytest.param(each, marks=[SWEEP, SAMPLE]) for each in PRECISIONS])
def test_the_machine_code_of_the_bulk_gemv(record_property, hollow, precision):
    _, _, gated, down, _ = gemms(one_layer(hollow, precision, 1))
    for launch in (gated, down):
        opcodes = sass.opcodes(launch.kernel.source, 90)
        multiplies = [i for i, name in enumerate(opcodes) if name.startswith("HMMA.16816")]
        wait = max(i for i, name in enumerate(opcodes[: multiplies[0]]) if "TRYWAIT" in name)
        loads = [i for i in range(wait, multiplies[-1]) if opcodes[i].startswith("LDS")]
        assert {opcodes[i] for i in loads} <= {"LDS.128", "LDS.U16"}  # the narrow ones are scales
        if precision == "int4":
            per_byte = (multiplies[-1] - loads[0]) / (4 * len(multiplies))
            record_property("instructions for a byte of values", round(per_byte, 2))
            assert per_byte <= 4.2


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("precision", "rows"), cases(PRECISIONS, [1, 16], sample=[("int4", 1)]) + cases(["int4"], [256])
)
def test_the_machine_code_of_the_mlp(record_property, hollow, architecture, precision, rows):
    with forcing("gemm", lambda candidate: candidate.variant.name in ("gemv", "mma_gemm")):
        step = one_layer(hollow, precision, *((1, rows) if rows > 32 else (rows, 1)), architecture)
    _, _, gated, down, _ = gemms(step)
    for launch in (gated, down):
        opcodes = sass.opcodes(launch.kernel.source, architecture)
        loads = [i for i, name in enumerate(opcodes) if name.startswith(("LDG.E.NA", "LDGSTS"))]
        multiplies = [i for i, name in enumerate(opcodes) if name.startswith("HMMA.16816")]
        assert loads and all(opcodes[i].endswith(".128") for i in loads)
        assert multiplies and not any(name.startswith(("STL", "LDL")) for name in opcodes)
        if (architecture, rows) == (90, 1):  # weights are on their way to L2 before the wait
            assert opcodes[: opcodes.index("ACQBULK")].count("CCTL.E.PF2") >= 8
        if (precision, rows) == ("int4", 1):
            # An H100 can issue 11 for each byte of values that its memory delivers.
            per_byte = (multiplies[-1] - loads[0]) / (16 * len(loads))
            record_property("instructions for a byte of values", round(per_byte, 2))
            assert per_byte <= 4.2


@pytest.mark.parametrize(
    ("name", "precision", "batch"),
    cases(LLAMAS, PRECISIONS, [1], sample=[("1B", "int4", 1)]) + cases(["8B"], ["int4"], [16]),
)
def test_the_bytes_that_a_step_reads(record_property, hollow, name, precision, batch):
    """One layer at full width, which leaves activations a larger share than the whole model does."""
    arch = dataclasses.replace(LLAMAS[name], layers=1, vocab_size=1024, max_positions=CAPACITY)
    ours = session(hollow(arch, precision), CUDA)
    binding, cache = bind_cache(ours, arch, batch, CAPACITY)
    bind_tokens(binding, batch, 1, PROMPT + 1)
    with emulator.measure() as step:
        ours.run_with_iobinding(binding)
    attention = 2 * (arch.heads + arch.kv_heads) * arch.head_size
    weights = arch.hidden_size * (attention + 3 * arch.mlp_size + arch.vocab_size)
    needed = weights * (2 if precision == "float16" else 1 / 2 + 2 / 32) + cache * PROMPT / CAPACITY
    ratio = sum(launch.bytes_read for launch in step.launches) / needed
    record_property("read over weights and live cache", round(ratio, 4))
    assert 1 <= ratio <= 1.05
    launches = [launch for launch in step.launches if "gem" in launch.name]
    assert len(launches) == 5 and not [launch.conflicts for launch in launches if launch.conflicts]
