import _thread
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpurt
from gpurt import errors
from gpurt.runtime.host import HostTaskRunner
from tests import emulator
from tests.control.support import check, normal
from tests.support import CPU, CUDA, assert_same, parse_model, session

ACCUMULATE = """g (int64 trips, float[n] x, float[n] step) => (float[n] y, float[t, n] history) {
    y, history = Loop(trips, "", x) <body = b (int64 i, bool go, float[n] s)
            => (bool on, float[n] next, float[n] out) {
        on = Identity(go)
        next = Add(s, step)
        out = Identity(s)
    }>
}"""


def accumulate(trips, size=3):
    return {"trips": np.array(trips), "x": normal(size), "step": normal(size, seed=1)}


def test_trip_counts_and_shapes_change(provider):
    feeds = [accumulate(*each) for each in [(3, 3), (1, 3), (0, 3), (-1, 2), (5, 4), (2, 7), (2, 0)]]
    check(parse_model(ACCUMULATE), provider, *feeds)


def test_plans_do_not_multiply_with_the_trip_count():
    few, many = (check(parse_model(ACCUMULATE), CPU, accumulate(trips)) for trips in (2, 500))
    assert len(few.explain().plans) == len(many.explain().plans)


@pytest.mark.emulated
def test_an_iteration_is_one_graph_launch_and_its_data_stays_on_the_device():
    feeds = accumulate(9, 1024)
    ours = check(parse_model(ACCUMULATE), CUDA, feeds, feeds, feeds)
    with emulator.measure() as spent:
        ours.run(None, feeds)
    assert (spent.graph_launches, spent.graph_captures) == (9 + 1, 0)  # the last one writes the outputs
    guards = [guard for plan in ours.explain().plans for guard in plan.guards]
    assert {guard.split()[-1] for guard in guards if guard.startswith("s is ")} == {"cuda:0"}
    assert "step is float32[1024] on cuda:0" in guards


def test_a_condition_on_data_and_a_state_that_grows(provider):
    model = parse_model("""g (bool start, float[n] x, float limit) => (float[m] y, int64[t] steps) {
        y, steps = Loop("", start, x) <body = b (int64 i, bool go, float[k] s)
                => (bool on, float[j] next, int64 at) {
            next = Concat<axis=0>(s, x)
            total = ReduceSum<keepdims=0>(next)
            on = Less(total, limit)
            at = Identity(i)
        }>
    }""")
    cases = [(True, [1, 2], 20), (False, [1, 2], 20), (True, [1, 1, 1], 1), (True, [2], 9)]
    check(model, provider, *({"start": c, "x": np.float32(x), "limit": np.float32(n)} for c, x, n in cases))


def test_a_slice_by_the_iteration_number_takes_few_plans(provider):
    model = parse_model("""g (float[n] x)
            => (float[t, 1] y) <bool yes = {1}, int64[1] zero = {0}, int64[1] one = {1}> {
        count = Size(x)
        y = Loop(count, yes) <body = b (int64 i, bool go) => (bool on, float[1] out) {
            on = Identity(go)
            start = Unsqueeze(i, zero)
            end = Add(start, one)
            out = Slice(x, start, end)
        }>
    }""")
    assert len(check(model, provider, {"x": normal(64)}).explain().plans) <= 12


def test_loops_nest_and_capture_from_every_level(provider):
    model = parse_model("""g (int64 n, float[2] x) => (float[2] y) <bool yes = {1}, float[2] w = {0.5, -1}> {
        y = Loop(n, yes, x) <body = outer (int64 i, bool go, float[2] s) => (bool on, float[2] next) {
            on = Identity(go)
            scaled = Mul(s, w)
            next = Loop(i, yes, s) <body = inner (int64 j, bool more, float[2] t)
                    => (bool again, float[2] u) {
                again = Identity(more)
                u = Sum(t, scaled, x, w)
            }>
        }>
    }""")
    check(model, provider, *({"n": n, "x": normal(2)} for n in (4, 0, 2)))


def test_an_output_never_aliases_a_feed():
    feeds = accumulate(0)
    y, _ = session(parse_model(ACCUMULATE), CPU).run(None, feeds)
    assert not np.shares_memory(y, feeds["x"])


def test_a_gathered_output_keeps_its_shape():
    model = parse_model(ACCUMULATE.replace("Add(s, step)", "Concat<axis=0>(s, step)"))
    with pytest.raises(errors.InvalidArgument, match=r"Loop node .* from float32\[3\] to float32\[6\]"):
        session(model, CPU).run(None, accumulate(2))


@pytest.mark.parametrize("how", ["terminate", "interrupt"])
def test_an_endless_loop_can_be_stopped(provider, how, monkeypatch):
    model = parse_model("""g (bool go, float[2] x) => (float[2] y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[2] s) => (bool on, float[2] next) {
            on = Identity(c)
            next = Neg(s)
        }>
    }""")
    ours, options, is_running = session(model, provider), gpurt.RunOptions(), threading.Event()
    run = HostTaskRunner.run

    def run_and_await_stop(*arguments):
        results = run(*arguments)
        is_running.set()
        stopper.join()  # an interrupt inside one of the emulator's callbacks would be lost
        return results

    monkeypatch.setattr(HostTaskRunner, "run", run_and_await_stop)

    def stop():
        is_running.wait()
        _thread.interrupt_main() if how == "interrupt" else setattr(options, "terminate", True)

    stopper = threading.Thread(target=stop, daemon=True)
    stopper.start()
    with pytest.raises(KeyboardInterrupt if how == "interrupt" else errors.Fail):
        ours.run(None, {"go": np.array(True), "x": normal(2)}, options)
    stopper.join()
    assert_same(ours.run(None, {"go": np.array(False), "x": normal(2)}), [normal(2)])


SCAN_BODY = """body = b (float[k] s, float[k] p, float[k] q) => (float[k] next, float[k] out) {
    product = Mul(p, q)
    next = Add(s, product)
    out = Mul(next, scale)
}"""


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_directions = [1, 0], scan_output_directions = [1],",
        "scan_input_axes = [1, -1], scan_output_axes = [-1], scan_input_directions = [0, 1],",
    ],
)
def test_scan(provider, attributes):
    model = parse_model(f"""g (float[k] s0, float[a, b] x, float[a, b] z, float scale)
            => (float[k] last, float[c, d] y) {{
        last, y = Scan(s0, x, z) <num_scan_inputs = 2, {attributes} {SCAN_BODY}>
    }}""")
    shapes = [(4, 3), (1, 3), (5, 2)]
    feeds = [
        {"s0": normal(k), "x": normal(*shape), "z": normal(*shape, seed=1), "scale": np.float32(2)}
        for t, k in shapes
        for shape in [(k, t) if "axes" in attributes else (t, k)]
    ]
    check(model, provider, *feeds)


def test_a_scan_over_nothing_gives_its_state_and_empty_outputs_of_the_right_shape(provider):
    model = parse_model(f"""g (float[k] s0, float[a, k] x, float scale) => (float[k] last, float[c, k] y) {{
        last, y = Scan(s0, x, x) <num_scan_inputs = 2, {SCAN_BODY}>
    }}""")
    results = session(model, provider).run(None, {"s0": normal(3), "x": normal(0, 3), "scale": np.float32(2)})
    assert_same(results, [normal(3), normal(0, 3)])


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_over_batches_in_opset_8(provider, lengths):
    model = parse_model(
        f"""g (int64[n] lengths, float[n, k] s0, float[n, t, k] x, float scale)
                => (float[n, k] last, float[n, t, k] y) {{
        last, y = Scan({lengths}, s0, x, x) <num_scan_inputs = 2, directions = [1, 0], {SCAN_BODY}>
    }}""",
        opset=8,
    )
    feeds = [
        {
            "lengths": np.array(each),
            "s0": normal(len(each), 2),
            "x": normal(len(each), 3, 2),
            "scale": np.float32(2),
        }
        for each in ([3, 1], [2], [1, 2, 3])
    ]
    check(model, provider, *feeds)


def test_scanned_inputs_have_one_length():
    model = parse_model(f"""g (float[k] s0, float[a, k] x, float[b, k] z, float scale)
            => (float[k] last, float[c, k] y) {{
        last, y = Scan(s0, x, z) <num_scan_inputs = 2, {SCAN_BODY}>
    }}""")
    feeds = {"s0": normal(2), "x": normal(3, 2), "z": normal(4, 2), "scale": np.float32(2)}
    with pytest.raises(errors.InvalidArgument, match="must have one length"):
        session(model, CPU).run(None, feeds)


def test_threads_share_a_loop():
    ours, feeds = session(parse_model(ACCUMULATE), CPU), [accumulate(3 + n, 2 + n) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feed: ours.run(["y"], feed), feeds * 3))
    for feed, result in zip(feeds * 3, results, strict=True):
        assert_same(result, [feed["x"] + np.float32(feed["trips"]) * feed["step"]], atol=1e-5)


def test_a_loop_with_no_condition_input_still_heeds_its_body():
    model = parse_model(ACCUMULATE.replace("Identity(go)", "Not(go)"))
    assert len(check(model, CPU, accumulate(5)).run(None, accumulate(5))[1]) == 1


def test_each_iteration_draws_new_random_numbers():
    model = parse_model(ACCUMULATE.replace("out = Identity(s)", "out = RandomUniformLike<seed = 1.0>(s)"))
    ours = session(model, CPU)
    drawn = np.concatenate([ours.run(None, accumulate(4, size))[1][:, 0] for size in (3, 5, 3)])
    assert len(set(drawn)) == len(drawn)
