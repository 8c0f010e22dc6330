"""The tuner can run every kind of attention node on the family's sample inputs."""

from unittest import mock

import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda.runtime.context import ExecutionContext
from tests.attention import test_dense as dense
from tests.attention.caches import INT8, quantized, sliding
from tests.support import CUDA
from tests.support.attention_cases import BOTH, FLOAT16, make_case
from tests.support.attention_paging import make_paged_case
from tests.tuning.conftest import cache, clock  # noqa: F401
from tests.tuning.test_families import tuned_families

pytestmark = [pytest.mark.emulated, pytest.mark.sweep, pytest.mark.usefixtures("clock")]

HALF = {"dtype": FLOAT16, "shared": BOTH}
CASES = {
    "padded chunk": lambda: make_case(
        [300, 40], 70, counts=[70, 9], capacity=333, layout="BNHS", pairs=32, position_ids=True, **HALF
    ),
    "later chunk": lambda: make_case([300], 70, bias=(False, True), sinks=True, norms=True),
    "borrowed": lambda: make_case([300], 70, borrowed=True, dtype=FLOAT16),
    "sliding": lambda: sliding(make_case([900], 70, capacity=900, pairs=32, **HALF), 301, 290),
    "sliding decode": lambda: sliding(make_case([900], capacity=900, pairs=32, **HALF), 300, 300),
    "quantized": lambda: quantized(make_case([200], 30, capacity=256, **HALF), INT8),
}


def tuning_session(model, config=()):
    options = gpurt.SessionOptions()
    options.config.update(config)
    return gpurt.InferenceSession(model.SerializeToString(), options, [(CUDA, {"tuning": "exhaustive"})])


@pytest.mark.parametrize("name", CASES)
def test_a_cache(name):
    case = CASES[name]()
    session = tuning_session(case.model(), case.config)
    case.check(case.run(session))
    assert tuned_families(session) == {"attention"}


@pytest.mark.parametrize("sequences", [[(300, 1), (9, 1)], [(300, 1), (0, 70), (40, 3)]])
def test_a_paged_cache_is_tuned_on_a_part_of_its_blocks(sequences):
    case = make_paged_case(sequences, dtype=FLOAT16, pairs=32)
    spare = [(0, 2000), (0, 0), (0, 0), (0, 0)]
    case = case.changed(**{name: np.pad(case.inputs[name], spare) for name in ("key_cache", "value_cache")})
    session = tuning_session(case.model())
    with mock.patch.object(
        ExecutionContext, "make_room", autospec=True, side_effect=ExecutionContext.make_room
    ) as make_room:
        case.check(case.run(session))
    assert tuned_families(session) == {"attention"}
    assert max(call.args[1] for call in make_room.call_args_list) < case.inputs["key_cache"].nbytes


def test_key_lengths_and_a_mask():
    inputs = dense.normals(0, FLOAT16, (2, 2, 70, 64), *[(2, 1, 333, 64)] * 2, (2, 1, 1, 333))
    inputs += [None, None, np.array([333, 90])]
    session = dense.verify(CUDA, *inputs, session=tuning_session(dense.attention(*inputs)[0]))
    assert tuned_families(session) == {"attention"}
