import fcntl
import json
import os
import signal
import subprocess
import time
from functools import partial

from filelock import FileLock

from bench.gpu.harness import OURS, Case, Result, run_cases
from bench.gpu.report import Report

PATIENCE = 120


def identify():
    return {"pid": os.getpid()}


def fail():
    raise AssertionError("wrong | answer\nin detail")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def start_lock_holder(path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "600"], stdout=file)
    return {}


def case(function, runtime=OURS, timeout=PATIENCE):
    return Case("case", runtime, function, timeout)


def after(seconds):
    return time.monotonic() + seconds


def meet(folder, own, other):
    (folder / own).touch()
    while not (folder / other).exists():
        time.sleep(0.01)
    return {"name": own}


def test_cases_can_run_at_once_and_keep_their_order(tmp_path):
    cases = [case(partial(meet, tmp_path, "a", "b")), case(crash), case(partial(meet, tmp_path, "b", "a"))]
    results = run_cases(cases, after(PATIENCE), at_once=2)
    assert [result.figures for result in results] == [{"name": "a"}, {}, {"name": "b"}]


def test_later_cases_survive_in_a_fresh_process():
    good, hang = case(identify), case(partial(time.sleep, 600), timeout=0.2)
    cases = [good, good, case(fail), good, case(crash), good, hang, good, case(identify, "peer")]
    results = list(run_cases(cases, after(600)))
    statuses = [result.status for result in results]
    assert statuses == ["ok", "ok", "failed", "ok", "crashed", "ok", "timed out", "ok", "ok"]
    first, second, *later = (result.figures["pid"] for result in results if result.status == "ok")
    assert first == second
    assert len({os.getpid(), first, *later}) == 6
    assert "wrong | answer" in results[2].error
    assert results[2].figures == {}


def test_the_deadline_cuts_a_case_short_and_lists_the_rest():
    results = run_cases([case(partial(time.sleep, 600)), case(identify)], after(1))
    assert [result.status for result in results] == ["timed out", "not run"]


def test_what_a_case_started_ends_with_its_worker(tmp_path):
    results = run_cases([case(partial(start_lock_holder, tmp_path / "lock"))], after(PATIENCE))
    assert [result.status for result in results] == ["ok"]
    with FileLock(tmp_path / "lock", timeout=PATIENCE) as lock:
        assert lock.is_locked


def test_the_report_is_on_disk_after_every_result(tmp_path):
    report = Report(tmp_path / "new", {"GPU": "real"})
    for count, result in enumerate(run_cases([case(identify), case(fail)], after(PATIENCE)), 1):
        report.add(result)
        assert len(json.loads((tmp_path / "new/report.json").read_text())["results"]) == count
    assert "| failed: AssertionError: wrong \\| answer |" in (tmp_path / "new/report.md").read_text("utf-8")
    assert [result.status for result in report.failures] == ["failed"]


def test_the_summary_sets_figures_against_targets_and_the_best_peer(tmp_path):
    report = Report(tmp_path, {})
    for name, runtime, figures in [
        ("copy", OURS, {"GB/s": 3000.0}),
        ("attention/decode-32768", OURS, {"GB/s": 2700.0}),
        ("attention/decode-32768-BNHS", OURS, {"GB/s": 2400.0}),
        ("decode/llama-int4", OURS, {"tokens/s": 400.0}),
        ("decode/llama-int4", "slow", {"tokens/s": 200.0}),
        ("decode/llama-int4", "fast", {"tokens/s": 250.0}),
        ("decode/llama-float16", OURS, {"tokens/s": 150.0}),
        ("decode/llama-float16", "torch-graph", {"tokens/s": 100.0}),
        ("decode/llama-float16-x16", OURS, {"tokens/s": 1800.0}),
        ("network/bert-float16-x1", OURS, {"items/s": 1100.0}),
        ("network/bert-float16-x1", "torch-graph", {"items/s": 500.0}),
        ("network/bert-float16-x1", "torch-compile", {"items/s": 1000.0}),
    ]:
        report.add(Result(name, runtime, "ok", figures))
    report.add(Result("decode/llama-float16", "torch-compile", "timed out"))
    summary = report.summary()
    assert "int4 decode, tokens/s | 400 | ≥ 500 | **no** | 250 (fast) |" in summary
    assert "BNSH, % of copy | 90 | ≥ 85 | yes |" in summary
    assert "BNHS, % of copy | 80 | ≥ 85 | **no** |" in summary
    assert "over batch 1 | 12 | ≥ 11 | yes |" in summary
    assert "batch 1, over the best peer | 1.1 | ≥ 1.5 | **no** | 1,000 (torch-compile) |" in summary
    assert "float16 decode, over the best peer |  | ≥ 1.05 | a peer did not run |" in summary
    assert summary.count("| ≥ ") == 7  # the targets whose case has no figure are left out
    assert report.failures == []
    report.plot()
    drawn = (tmp_path / "report.svg").read_text("utf-8")
    assert "Llama-3.1-8B float16 decode" in drawn and "torch-compile" in drawn
    assert drawn.count('id="axes_') == 3  # attention, decode and BERT
