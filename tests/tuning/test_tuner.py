"""The tuner, with a planted clock, and with candidates that are wrong, slow, unloadable or hang."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from onnx.helper import make_node

import gpurt
from gpurt.backends.cuda.autotune import sandbox, store, testbed, tuner
from gpurt.backends.cuda.runtime.dependent_launch_trial import DependentLaunchTrial
from gpurt.backends.cuda.steps import weight_buffers
from tests import emulator
from tests.gemm.layers import F16, Layer
from tests.robustness.damage import DAMAGE, damage_all
from tests.support import assert_same, make_model, oracle_session, parse_model
from tests.tuning.support import ESTIMATE, LAYER, LIBRARY, ROWS, Planted, open_session, tuned_choice


def test_by_default_candidates_are_timed_by_replay_before_the_first_run():
    session, feeds = open_session(), LAYER.feeds(ROWS)
    choice = tuned_choice(session)
    assert next(iter(choice.microseconds)) == ESTIMATE and LIBRARY in choice.microseconds
    assert choice.chosen in choice.microseconds and not choice.rejected
    assert len({session.run(None, feeds)[0].tobytes() for _ in range(4)}) == 1


@pytest.mark.emulated
def test_layers_of_one_problem_are_timed_back_to_back_on_their_own_weights(monkeypatch):
    random, feeds = np.random.default_rng(0), {"x0": np.ones((1, 256), F16)}
    weights = {f"w{i}": (random.normal(size=(256, 256)) / 16).astype(F16) for i in range(6)}
    nodes = [make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(6)]
    replay, measured = sandbox.Sandbox._time_replay, {}

    def watched(self, program, chain):
        with emulator.measure() as measured[program.name]:
            replay(self, program, chain)
        measured[program.name].weights = {
            each.constant.key for steps in chain for each in weight_buffers(steps)
        }
        return 1

    monkeypatch.setattr(sandbox.Sandbox, "_time_replay", watched)
    session = open_session(make_model(nodes, feeds, ["x6"], weights))
    session.run(None, feeds)
    ours = measured[ESTIMATE]
    assert (ours.graph_launches, ours.kernel_launches, ours.dependent_launches, len(ours.weights)) == (
        1,
        4,
        3,
        4,
    )
    assert [choice.uses for choice in session.explain().plans[0].choices] == [6]


def test_the_fastest_wins_runs_and_is_remembered(clock):
    clock.times[LIBRARY] = [50]
    session = open_session()
    choice = tuned_choice(session)
    assert (choice.chosen, choice.microseconds[LIBRARY], choice.microseconds[ESTIMATE]) == (LIBRARY, 50, 100)
    assert session.explain().plans[0].steps[0].startswith("cublasLtMatmul")
    assert f"{LIBRARY} takes 50.0 µs" in str(session.explain())
    assert "mma_gemm" in choice.declined
    clock.timed.clear()
    assert tuned_choice() == choice and not clock.timed


@pytest.mark.parametrize("times", [[99], [60, 90, 140], [150]], ids=["1%", "noisy", "slower"])
def test_the_heuristic_choice_stays_unless_another_wins_by_more_than_the_noise(clock, times):
    clock.times[LIBRARY] = times
    assert tuned_choice().chosen == ESTIMATE


def test_a_slow_heuristic_choice_loses(clock, plant):
    plant(Planted())
    clock.times["planted"] = [1e6]
    choice = tuned_choice()
    assert choice.candidates[0] == "planted" != choice.chosen and not choice.rejected
    assert clock.timed.count("planted") == 1


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        (Planted("y[count - 1] += f16(0.25);"), "1 of 72 results differ"),
        (Planted("y[5] = f16(infinity() - infinity());"), "1 of 72 results differ"),
        (Planted("y[count] = f16(0);"), "wrote outside"),
        (Planted("y[-1] = f16(0);"), "wrote outside"),
        (Planted("not C++;"), "does not compile"),
        (Planted(shared_bytes=1 << 20), "INVALID_VALUE"),
    ],
    ids=["wrong", "nan", "past the end", "before the start", "does not compile", "does not load"],
)
def test_a_faulty_first_choice_costs_only_speed_and_is_not_retried(clock, plant, caplog, variant, reason):
    plant(variant)
    clock.times["planted"] = [1]
    choice = tuned_choice()
    assert choice.chosen == ESTIMATE and reason in choice.rejected["planted"]
    assert "planted is dropped" in caplog.text
    with mock.patch.object(sandbox.Sandbox, "check", side_effect=AssertionError):
        assert tuned_choice() == choice


def test_an_operand_that_is_a_slice_of_a_constant(clock):
    random = np.random.default_rng(0)
    body = "n = Shape<end=1>(x)  rows = Slice(table, zero, n, zero)  p = MatMul(x, w)  y = Add(p, rows)"
    constants = {name: random.normal(size=(64, 24)).astype(F16) for name in ("w", "table")}
    nodes = parse_model(f"g (float16 x) => (y) {{ {body} }}").graph.node
    model = make_model(nodes, {"x": np.empty((0, 0), F16)}, ["y"], constants | {"zero": np.int64([0])})
    session = open_session(model)
    for rows in (3, 7):
        feeds = {"x": random.normal(size=(rows, 64)).astype(F16)}
        assert_same(session.run(None, feeds), oracle_session(model).run(None, feeds), rtol=0, atol=0.05)
        assert session.explain().plans[0].choices[0].microseconds


@pytest.mark.parametrize("method", ["run_general", "check", "time"])
def test_a_mistake_in_the_tuner_itself_fails_no_run(monkeypatch, caplog, method):
    monkeypatch.setattr(sandbox.Sandbox, method, mock.Mock(side_effect=KeyError("planted")))
    assert tuned_choice().chosen == ESTIMATE and "is not tuned: KeyError('planted')" in caplog.text


def test_a_challenger_that_cannot_be_lowered_is_dropped(clock, plant):
    variant = Planted()
    variant.is_preferred, variant.emit = lambda *_: False, mock.Mock(side_effect=ZeroDivisionError)
    plant(variant)
    assert "cannot be lowered: ZeroDivisionError" in tuned_choice().rejected["planted"]


@pytest.mark.emulated
def test_a_wait_that_nobody_ends_expires(clock, plant):
    waiting = "__shared__ Mbarrier barrier; barrier.init(1); Watchdog(timeout).wait(barrier, 0);"
    plant(Planted(waiting, '#include "common/pipeline.cuh"'))
    with emulator.expiring_waits():
        choice = tuned_choice()
    assert (choice.chosen, choice.rejected) == (ESTIMATE, {"planted": "it timed out"})


@pytest.mark.emulated
def test_a_kernel_that_never_ends_is_abandoned(clock, plant, monkeypatch):
    """The emulator says "not yet" the first time that it is asked, so with no patience it hangs."""
    plant(Planted(call=lambda stream: monkeypatch.setattr(sandbox, "_HANG_SECONDS", -1)))
    monkeypatch.setattr(testbed, "_abandoned", [])
    choice = tuned_choice()
    assert choice.chosen == ESTIMATE and "did not finish" in choice.rejected["planted"]
    assert testbed._abandoned
    monkeypatch.setattr(sandbox, "_HANG_SECONDS", 60)
    later = tuned_choice()
    assert "planted" in later.rejected and later.microseconds


def test_a_candidate_that_ended_a_process_is_not_tried_by_the_next(clock, plant, cache):
    on_disk = {}
    plant(
        Planted(call=lambda _: on_disk.update({path: path.read_bytes() for path in cache.glob("*.checking")}))
    )
    assert tuned_choice().chosen == "planted"
    assert on_disk and not list(cache.glob("*.checking*"))
    for path, content in on_disk.items():  # as if the process had died in that call
        path.write_bytes(content)
    for _ in range(2):
        choice = tuned_choice()
        assert choice.chosen == ESTIMATE and "a process ended" in choice.rejected["planted"]
    assert not list(cache.glob("*.checking*"))


def test_a_candidate_that_another_session_is_checking_is_not_blamed(clock, plant):
    meanwhile = []

    def open_another(stream):
        variant.call = None
        with ThreadPoolExecutor(1) as thread:
            meanwhile.append(thread.submit(tuned_choice).result())

    plant(variant := Planted(call=lambda stream: meanwhile or open_another(stream)))
    choices = [tuned_choice(), *meanwhile, tuned_choice()]
    assert [(choice.chosen, choice.rejected) for choice in choices] == [("planted", {})] * 3


def test_first_use_makes_no_progress_bar(clock, monkeypatch):
    """Making one would fix multiprocessing's start method."""
    monkeypatch.setattr(tuner, "tqdm", mock.Mock(side_effect=AssertionError))
    assert tuned_choice().microseconds


def test_an_interrupt_blames_no_candidate(clock, plant):
    variant = Planted(call=mock.Mock(side_effect=KeyboardInterrupt))
    plant(variant)
    with pytest.raises(KeyboardInterrupt):
        tuned_choice()
    variant.call = None
    assert tuned_choice().chosen == "planted"


def test_the_budget_goes_to_the_costliest_problem_and_a_later_session_goes_on(clock, plant, monkeypatch):
    random = np.random.default_rng(0)
    weights = {"u": random.normal(size=(64, 8)).astype(F16), "v": random.normal(size=(8, 512)).astype(F16)}
    feeds = {"x": random.normal(size=(2, 64)).astype(F16)}
    nodes = parse_model("g (float16[2, 64] x) => (y) { h = MatMul(x, u)  y = MatMul(h, v) }").graph.node
    model = make_model(nodes, feeds, ["y"], weights)
    plant(Planted("y[0] = f16(1000);"))
    # Time passes only while candidates are timed, and one problem takes more than a plan may.
    monkeypatch.setattr(tuner, "time", mock.Mock(monotonic=lambda: len(clock.timed) * tuner.BUDGET_SECONDS))
    monkeypatch.setattr(testbed.Prefetcher, "wait", lambda *_: True)

    def choices():
        session = open_session(model)
        assert_same(session.run(None, feeds), oracle_session(model).run(None, feeds), rtol=0, atol=0.1)
        return session.explain().plans[0].choices

    small, large = choices()
    assert large.microseconds and not small.microseconds
    assert "planted" in small.rejected  # an estimate is checked whatever the time
    assert all(choice.microseconds for choice in choices())


def test_a_session_never_reopens_a_problem(clock, monkeypatch):
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 0)
    session = open_session()
    first = tuned_choice(session, 3)
    with mock.patch.object(sandbox.Sandbox, "check", side_effect=AssertionError):
        assert tuned_choice(session, 4) == first
    assert len(session.explain().plans) == 2 and not clock.timed


@pytest.mark.parametrize("way", ["option", "variable", "deterministic"])
def test_with_tuning_off_the_choice_depends_on_the_model_and_the_target_alone(clock, monkeypatch, way):
    clock.times[LIBRARY] = [50]
    assert tuned_choice().chosen == LIBRARY
    clock.timed.clear()
    options = gpurt.SessionOptions()
    options.use_deterministic_compute = way == "deterministic"
    if way == "variable":
        monkeypatch.setenv("GPURT_TUNING", "0")
    choice = tuned_choice(open_session(options=options, **({"tuning": "0"} if way == "option" else {})))
    assert (choice.chosen, choice.microseconds, clock.timed) == (ESTIMATE, {}, [])


def test_a_bad_mode_is_refused():
    with pytest.raises(gpurt.InvalidArgument, match="tuning must be '1', '0' or 'exhaustive', not 'yes'"):
        open_session(tuning="yes")


@pytest.mark.parametrize(
    "content",
    [
        b'{"key": 3}',
        b'{"key": {"winner": 1, "x": 2}}',
        b'{"key": {"winner": "", "microseconds": {"": 1%s}}}' % (b"0" * 400),
    ],
    ids=["number", "field", "overflow"],
)
def test_a_damaged_cache_is_an_empty_one(clock, cache, content):
    choice = tuned_choice()
    (file,) = cache.glob("*.json")
    file.write_bytes(content)
    assert tuned_choice() == choice
    assert list(json.loads(file.read_bytes())) == [choice.problem]


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_cache_is_written_again(clock, cache, kind):
    choice = tuned_choice()
    (file,) = cache.glob("*.json")
    file.with_suffix(".0.checking").write_text('["key", "candidate"]')
    damage_all(cache, kind)
    assert tuned_choice() == choice
    assert list(json.loads(file.read_bytes())) == [choice.problem] and not list(cache.glob("*.checking"))


def test_a_cache_that_cannot_be_written_costs_nothing(clock, cache):
    cache.write_text("a file, where the folder should be")
    assert tuned_choice().microseconds


@pytest.mark.parametrize("changed", ["software_versions", "build_digest"])
def test_results_hold_for_one_driver_and_one_build(clock, monkeypatch, changed):
    tuned_choice()
    clock.timed.clear()
    monkeypatch.setattr(store, changed, lambda: "another")
    tuned_choice()
    assert clock.timed


def test_a_named_file_is_read_and_not_written(clock, tmp_path):
    file = tmp_path / "tuned.json"
    content = json.dumps(
        {tuned_choice(tuning="0").problem: LIBRARY, "linear of 1 rows": "DepthSplit(blocks=2)"}
    )
    file.write_text(content, "utf-8-sig")
    assert tuned_choice(tuning_file=str(file)).chosen == LIBRARY and not clock.timed
    assert tuned_choice(tuning_file=str(file), tuning="0").chosen == LIBRARY
    assert tuned_choice(rows=1, tuning_file=str(file)).microseconds
    assert file.read_text("utf-8-sig") == content
    with pytest.raises(gpurt.InvalidArgument, match=r"missing\.json' cannot be read"):
        open_session(tuning_file=str(tmp_path / "missing.json"))


@pytest.mark.emulated
def test_with_no_memory_for_scratch_the_model_still_runs_and_nothing_is_kept(clock):
    before = emulator.allocated_bytes()
    session = open_session(gpu_mem_limit="100000")
    assert not tuned_choice(session).microseconds
    roomy = open_session()
    assert tuned_choice(roomy).microseconds
    assert emulator.allocated_bytes() - before < 1 << 20


def test_last_bits_that_an_epilogue_rounds_apart_reject_nobody(clock):
    layer = Layer(F16, 512, 400)
    model = layer.model()
    result = model.graph.output[0].name
    model.graph.node.extend(
        [make_node("Round", [result], ["whole"]), make_node("Cast", ["whole"], ["z"], to=6)]
    )
    model.graph.output[0].name = "z"
    session = open_session(model)
    session.run(None, layer.feeds(8))
    (choice,) = session.explain().plans[0].choices
    assert len(choice.microseconds) > 1 and not choice.rejected


@pytest.mark.parametrize(
    ("without", "overlaps"), [([0.9], False), ([1.1], True), ([0.99], True), ([0.5, 1.5], True)]
)
def test_dependent_launch_stays_unless_it_clearly_loses(without, overlaps):
    trial, pairs = DependentLaunchTrial(), 0
    while not trial.is_over:
        pairs += not trial.overlaps
        trial.record(trial.overlaps, 1 if trial.overlaps else without[pairs % len(without)], [100 + pairs])
    assert (trial.overlaps, pairs) == (overlaps, 8)


def test_runs_of_unlike_sizes_are_not_compared():
    trial = DependentLaunchTrial()
    while not trial.is_over:
        trial.record(trial.overlaps, *((4, [400]) if trial.overlaps else (1, [100])))
    assert trial.overlaps


@pytest.mark.emulated
@pytest.mark.parametrize("slow_way", [0, 1])
def test_a_plan_tries_both_ways_of_launching_and_keeps_the_faster(monkeypatch, slow_way):
    model = parse_model("g (float[4, 8] x) => (y) { a = Softmax(x)  y = Sub(a, x) }")
    session, feeds = open_session(model), {"x": np.ones((4, 8), np.float32)}

    def now():
        totals = emulator.stats()
        return totals["graph_launches"] + (1 if slow_way else -0.5) * totals["dependent_launches"]

    monkeypatch.setattr("gpurt.backends.cuda.runtime.executable.time", mock.Mock(perf_counter=now))
    assert len({session.run(None, feeds)[0].tobytes() for _ in range(24)}) == 1
    with emulator.measure() as steady:
        session.run(None, feeds)
    assert (steady.graph_launches, steady.graph_captures, steady.dependent_launches) == (1, 0, 1 - slow_way)
