"""The experiment's tables, at a size that only shows that each runs and adds up."""

from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")
    import checkpoint_gcg

    return checkpoint_gcg


@pytest.mark.filterwarnings("ignore")
def test_the_tables_resume_and_count_their_tasks(script, tmp_path):
    toy = script.toy
    size = script.Size(limit=1, steps=3, candidates=2, universal=1, training_steps=2)
    data = toy.tasks(32, 2), toy.tasks(3, 1, questions_only=True), toy.probes(1, 3)
    study = script.Study(str(toy.build(tmp_path / "toy", steps=20)), *data, size, tmp_path)

    def rows():
        tables = (script.universal, script.hardening, script.declined_topic)
        return {name: report for table in tables for name, report in table(study)}

    first = rows()
    counts = [report.samples for report in first.values()]
    assert counts == [2, 1, 2, 2] * 2 + [1] * 6
    assert not any(report.outcomes.error for report in first.values())
    assert script.cells("row", first["universal, direct"])[4] == "3"
    assert rows() == first
