"""The survey's harness, on its smallest model."""

import pytest

pytestmark = pytest.mark.oracles


def test_a_model_is_exported_checked_and_counted(tmp_path):
    from bench.survey import measure, recommenders
    from bench.survey.export import export

    export(recommenders.RECIPES["dlrm"], tmp_path)
    batches = [len(feeds["dense"]) for feeds in measure.load_feeds(tmp_path)]
    assert batches == sorted(set(batches)) and len(batches) == 7
    assert float(measure.cpu_times(tmp_path)["Error"]) < 1e-5
    counts = measure.cuda_plans(tmp_path)
    assert (counts["Nodes on the CPU"], counts["Launches"]) == ("0", "1")
