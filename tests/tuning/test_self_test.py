"""The self-test of the newest kernels, which runs in a child process."""

import json
import subprocess
from unittest import mock

import pytest

from gpurt.backends.cuda.autotune import self_test, self_test_models
from gpurt.backends.cuda.ops import attention, conv, gemm
from gpurt.backends.cuda.variants import KernelCandidate
from tests import emulator
from tests.emulator import processes
from tests.gemm.layers import F16, Layer
from tests.robustness.damage import DAMAGE, damage_all
from tests.spatial.networks import played
from tests.support import CUDA, session

pytestmark = pytest.mark.emulated
LAYER = Layer(F16, 64, 24, bits=4, norm="rms")


@pytest.fixture
def child(monkeypatch, tmp_path):
    """A function that plants the child's program, and gives a record of its runs."""
    monkeypatch.delenv("GPURT_SELF_TEST")
    monkeypatch.setenv("GPURT_TUNING", "0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(self_test, "_CHILD", "planted_child")
    monkeypatch.setattr(self_test, "_started", {})
    monkeypatch.setattr(self_test.subprocess, "run", mock.Mock(wraps=subprocess.run))

    def plant(code):
        (tmp_path / "planted_child.py").write_text(f"import os, sys, time\n{code}")
        return self_test.subprocess.run

    return plant


def in_a_new_process():
    """What a run launches, and its kernel choice."""
    self_test._started.clear()
    ours = session(LAYER.model(), CUDA)
    with emulator.measure() as measured:
        LAYER.check(ours, 40)
    return measured, ours.explain().plans[0].choices[0]


READY = f"print({self_test.READY!r}, flush=True)"


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_verdict_is_reached_again(child, cache, kind):
    runs = child(f"{READY}; print({self_test.PASSED!r})")
    in_a_new_process()
    damage_all(cache, kind)
    for _ in range(2):
        assert in_a_new_process()[0].dependent_launches and runs.call_count == 2


def test_a_pass_is_remembered(child):
    runs = child(f"{READY}; print({self_test.PASSED!r})")
    for _ in range(2):
        measured, choice = in_a_new_process()
        assert measured.dependent_launches and "wgmma_gemm" not in choice.declined
    assert runs.call_count == 1


@pytest.mark.parametrize(
    ("code", "reason", "count"),
    [
        (f"{READY}; sys.exit('the GEMM kernels disagree')", "it failed: the GEMM kernels disagree", 1),
        (f"{READY}; os.abort()", "it failed: its process ended with status -6", 1),
        (f"{READY}; os.kill(os.getpid(), 9)", "it cannot run: its process ended with status -9", 2),
        (f"{READY}; time.sleep(100)", "it failed: it did not finish", 1),
        ("sys.exit('the GPU is busy')", "it cannot run: the GPU is busy", 2),
    ],
    ids=["wrong", "dies", "is killed", "hangs", "cannot run"],
)
def test_after_a_failure_a_session_keeps_to_mma_sync_and_says_why(
    child, monkeypatch, caplog, code, reason, count
):
    runs = child(code)
    monkeypatch.setattr(self_test, "_TIMEOUT_SECONDS", 2 if "sleep" in code else 100)
    measured, choice = in_a_new_process()
    assert measured.mma_instructions and not measured.wgmma_instructions and not measured.dependent_launches
    assert reason in caplog.text and reason in choice.declined["wgmma_gemm"]
    assert not in_a_new_process()[0].dependent_launches
    assert runs.call_count == count


def test_doctor_runs_it_again_and_shows_the_result(child, gpurt_says):
    child(f"{READY}; sys.exit('a fault')")
    assert "dependent launch: it failed: a fault." in gpurt_says("doctor")[0]
    runs = child(f"{READY}; print({self_test.PASSED!r})")
    devices = json.loads(gpurt_says("doctor --json")[0])["devices"]
    assert [device["self_test"] for device in devices] == [None, "passed", "passed"]
    runs.reset_mock()
    assert in_a_new_process()[0].dependent_launches and not runs.called


@pytest.mark.parametrize("architecture", [90, 120])
def test_its_models_try_every_variant_that_it_vouches_for(architecture):
    target = played(architecture)
    variants = [variant for module in (attention, conv, gemm) for variant in module.FAMILY.variants]
    vouched = {
        each
        for each in variants
        if KernelCandidate(each, None).is_self_tested and all(map(target.has, each.needs))
    }
    builders = [builder for _, builder in self_test_models.lowered_models(target)]
    assert vouched and vouched <= {each.chosen.variant for builder in builders for each in builder.selections}
    assert any(step.is_dependent for step in builders[0].steps)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "verdict"),
    [
        pytest.param("sm_90", "passed", marks=pytest.mark.sample),
        ("sm_120", "passed"),
        ("sm_80", "not needed"),
    ],
)
def test_the_real_one(architecture, verdict):
    code = "import gpurt; print(gpurt.run_self_test(gpurt.get_ep_devices()[1]))"
    result = processes.run_on(f"--arch {architecture}", code, GPURT_SELF_TEST="1")
    assert (result.returncode, result.stdout.strip()) == (0, verdict), result.stderr
