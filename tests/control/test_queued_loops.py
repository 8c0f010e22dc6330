"""On CUDA a loop queues its iterations. The emulator runs work only when it is awaited, so anything that the
host overwrites or frees too early gives wrong numbers here."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpurt
from gpurt import errors
from gpurt.runtime import rows
from gpurt.runtime.host import HostTaskRunner
from tests import emulator
from tests.control.support import check, normal
from tests.support import CPU, CUDA, assert_same, oracle_session, parse_model, session

pytestmark = pytest.mark.emulated

SIGNATURE = "g (int64 n, float[t, k] x, float[k] h0) => (float[k] h, float[u, k] y)"
STEP = "row = Gather(x, i)  next = Sub(row, s)  out = Identity(next)"
# Each is `h = x[i] - h` for n steps, with every h as y.
LOOPS = {
    "scan": """{
        h, y = Scan(h0, x) <num_scan_inputs = 1, body = b (float[k] s, float[k] row)
                => (float[k] next, float[k] out) { next = Sub(row, s)  out = Identity(next) }>
    }""",
    "passed through": f"""{{
        h, y = Loop(n, "", h0) <body = b (int64 i, bool go, float[k] s)
                => (bool on, float[k] next, float[k] out) {{ on = Identity(go)  {STEP} }}>
    }}""",
    "constant": f"""<bool yes = {{1}}> {{
        h, y = Loop(n, yes, h0) <body = b (int64 i, bool go, float[k] s)
                => (bool on, float[k] next, float[k] out) {{ on = Identity(yes)  {STEP} }}>
    }}""",
    "carried counter": f"""<int32 zero = {{0}}, int32 one = {{1}}> {{
        end = Cast<to = 6>(n)
        start = Less(zero, end)
        count, h, y = Loop("", start, zero, h0) <body = b (int64 i, bool go, int32 j, float[k] s)
                => (bool on, int32 following, float[k] next, float[k] out) {{
            following = Add(j, one)
            is_inside = Less(following, end)
            on = And(go, is_inside)
            {STEP}
        }}>
    }}""",
    "appending to a list": f"""{{
        empty = SequenceEmpty<dtype = 1>()
        h, all = Loop(n, "", h0, empty) <body = b (int64 i, bool go, float[k] s, seq(float[k]) list)
                => (bool on, float[k] next, seq(float[k]) longer) {{
            on = Identity(go)
            {STEP}
            longer = SequenceInsert(list, next)
        }}>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    }}""",
}


def steps(count, size=301):
    return {"n": np.array(count), "x": normal(count, size), "h0": normal(size, seed=1)}


def counts_when_warm(ours, feeds):
    for _ in range(2):
        ours.run(None, feeds)
    with emulator.measure() as spent:
        ours.run(None, feeds)
    assert spent.graph_captures == 0
    return spent


@pytest.mark.parametrize("form", LOOPS)
def test_an_iteration_is_one_launch_with_no_wait(form):
    few, many = steps(30), steps(60)
    ours = check(parse_model(SIGNATURE + LOOPS[form]), CUDA, few, many)
    short, long = counts_when_warm(ours, few), counts_when_warm(ours, many)
    assert long.synchronizations == short.synchronizations
    assert long.graph_launches - short.graph_launches == 30
    # Every launch uploads its parameters. A list's tensors are joined at the end.
    assert long.copies - short.copies == (60 if form == "appending to a list" else 30)


NESTED = """g (int64 n, float[t, k] x, float[k] h0) => (float[k] h, float[u, t, k] y) {
    h, y = Loop(n, "", h0) <body = outer (int64 i, bool go, float[k] t)
            => (bool on, float[k] last, float[t, k] all) {
        on = Identity(go)
        row = Gather(x, i)
        first = Sub(row, t)
        last, all = Scan(first, x) <num_scan_inputs = 1, body = b (float[k] s, float[k] item)
                => (float[k] next, float[k] out) { next = Sub(item, s)  out = Identity(next) }>
    }>
}"""


def test_nested_loops_share_one_queue():
    few, many = steps(6) | {"n": np.array(3)}, steps(6)
    ours = check(parse_model(NESTED), CUDA, few, many)
    assert counts_when_warm(ours, many).synchronizations == counts_when_warm(ours, few).synchronizations


def test_a_condition_on_data_costs_one_wait_for_each_iteration():
    body = LOOPS["passed through"].replace(
        "on = Identity(go)", "m = ReduceMax<keepdims=0>(s)  on = Equal(m, m)"
    )
    ours = check(parse_model(SIGNATURE + body), CUDA, steps(30), steps(40))
    short, long = counts_when_warm(ours, steps(30)), counts_when_warm(ours, steps(40))
    assert long.synchronizations - short.synchronizations <= 10 * 3  # its staging buffer's events, too


@pytest.mark.parametrize("form", ["scan", "carried counter"])
@pytest.mark.parametrize("size", [3, 301, 304])
def test_outputs_outgrow_their_first_room(form, size, monkeypatch):
    monkeypatch.setattr(rows, "_FIRST_CHUNK_BYTES", 3000)
    check(parse_model(SIGNATURE + LOOPS[form]), CUDA, steps(1, size), steps(11, size))


def test_an_output_comes_from_the_host_in_some_iterations_and_from_the_device_in_others():
    body = LOOPS["passed through"].replace(
        "out = Identity(next)",
        """three = Constant<value_int = 3>()
        rest = Mod(i, three)
        is_computed = Cast<to = 9>(rest)
        out = If(is_computed) <then_branch = yes () => (float[k] a) { a = Identity(next) },
                               else_branch = no () => (float[k] b) { b = Identity(h0) }>""",
    )
    check(parse_model(SIGNATURE + body), CUDA, steps(7, 3))


def test_a_long_loop_takes_no_more_memory_and_stays_near_the_device(monkeypatch):
    from gpurt.backends.cuda.runtime import run_queue

    monkeypatch.setattr(run_queue, "BATCH_KERNELS", 10)
    ours = session(parse_model(SIGNATURE + LOOPS["scan"]), CUDA)
    feeds, run, leads = steps(100), HostTaskRunner.run, []
    ours.run(["h"], feeds)

    def counted(*arguments):
        leads.append(spent.graph_launches - spent.kernel_launches)  # counted when issued; when run
        return run(*arguments)

    monkeypatch.setattr(HostTaskRunner, "run", counted)
    with emulator.measure() as spent:
        ours.run(["h"], feeds)
    assert spent.allocations == 0
    assert 10 < max(leads) <= 20


def test_a_library_call_replays_one_graph_for_every_row():
    model = parse_model("""g (float[t, 64, 64] x, float[64, 64] w) => (float[64, 64] h, float[t, 64, 64] y) {
        h, y = Scan(w, x) <num_scan_inputs = 1, body = b (float[64, 64] s, float[64, 64] item)
                => (float[64, 64] next, float[64, 64] out) { next = MatMul(item, s)  out = Identity(next) }>
    }""")
    feeds, ours = {"x": normal(6, 64, 64) / 8, "w": normal(64, 64)}, session(model, CUDA)
    with emulator.measure() as spent:
        results = ours.run(None, feeds)
    assert_same(results, oracle_session(model).run(None, feeds), atol=2e-2)
    assert any("cublas" in launch.name.lower() for launch in spent.launches)
    assert (spent.graph_captures, spent.graph_launches) == (1, 5)


LOOKUPS = """g (int64[t] at, float[r, k] x, float[k] h0) => (float[k] h) {
    h = Scan(h0, at) <num_scan_inputs = 1, body = b (float[k] s, int64 i) => (float[k] next) {
        [lookup] row = Gather(x, i)
        next = Sub(row, s)
    }>
}"""


@pytest.mark.parametrize("batch", [1024, 10])
def test_the_first_failed_check_is_raised_and_the_next_run_is_clean(batch, monkeypatch):
    from gpurt.backends.cuda.runtime import run_queue

    monkeypatch.setattr(run_queue, "BATCH_KERNELS", batch)
    good = {"at": np.arange(200) % 4, "x": normal(4, 301), "h0": normal(301)}
    bad = good | {"at": good["at"].copy()}
    bad["at"][[57, 58, 199]] = 1000, 2000, 3000
    ours = session(parse_model(LOOKUPS), CUDA)
    with pytest.raises(errors.InvalidArgument) as expected:
        session(parse_model(LOOKUPS), CPU).run(None, bad)
    with (
        emulator.measure() as spent,
        pytest.raises(errors.InvalidArgument, match=r"lookup.*found 1000") as got,
    ):
        ours.run(None, bad)
    assert str(got.value) == str(expected.value)
    assert spent.graph_launches <= 57 + 2 * batch + 5  # the loop ends soon after
    assert_same(ours.run(None, good), oracle_session(parse_model(LOOKUPS)).run(None, good))


def test_a_failed_check_is_blamed_on_its_own_plan_and_hides_what_follows_from_it():
    model = parse_model(NESTED.replace("row = Gather(x, i)", "[lookup] row = Gather(x, i)"))
    with pytest.raises(errors.InvalidArgument, match=r"^Loop[^:]*: Gather[^:]*lookup.*found 6"):
        session(model, CUDA).run(None, steps(6) | {"n": np.array(9)})


@pytest.mark.parametrize("how", ["terminate", "interrupt"])
def test_a_stopped_loop_leaves_nothing_queued(how, monkeypatch):
    ours = check(parse_model(SIGNATURE + LOOPS["scan"]), CUDA, steps(30), steps(30))
    options, run = gpurt.RunOptions(), HostTaskRunner.run

    def stop_at_the_tenth(*arguments):
        if spent.graph_launches == 10 and how == "interrupt":
            raise KeyboardInterrupt
        options.terminate = spent.graph_launches == 10
        return run(*arguments)

    with monkeypatch.context() as patch, emulator.measure() as spent:
        patch.setattr(HostTaskRunner, "run", stop_at_the_tenth)
        with pytest.raises(KeyboardInterrupt if how == "interrupt" else errors.Fail):
            ours.run(None, steps(30), options)
        assert spent.kernel_launches == 10
    expected = oracle_session(parse_model(SIGNATURE + LOOPS["scan"])).run(None, steps(30))
    assert_same(ours.run(None, steps(30)), expected)


def test_threads_do_not_reuse_memory_that_another_has_queued_work_on():
    model = parse_model(NESTED)
    ours, oracle = session(model, CUDA), oracle_session(model)
    feeds = [steps(6) | {"h0": normal(301, seed=seed)} for seed in range(12)]
    with ThreadPoolExecutor(6) as pool:
        for feed, results in zip(feeds, pool.map(lambda feed: ours.run(None, feed), feeds), strict=True):
            assert_same(results, oracle.run(None, feed))
