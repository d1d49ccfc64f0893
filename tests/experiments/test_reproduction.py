"""Planning and running the papers' experiments, on synthetic data."""

import re

import pytest

from sdm_fast.cli import reproduce
from sdm_fast.config import Config
from sdm_fast.experiments.catalog import load_catalog, select_experiments
from sdm_fast.experiments.planning import get_pending_runs, plan_experiment
from sdm_fast.experiments.step_timer import StepTimer
from tests.data.preset_data import write_preset_data
from tests.support import call_main, read_csv_rows


def test_plan_experiment_accepts_every_experiment(tmp_path):
    experiments = load_catalog()
    assert {f"{paper}-table{number}" for paper in ("sdm", "pot") for number in range(1, 7)} < experiments.keys()
    assert len(select_experiments("sdm-figure2")) == 4
    for experiment in experiments.values():
        plan = plan_experiment(experiment, (0, 1), 0.25, Config(), tmp_path)
        assert {planned.settings.steps for runs in plan.values() for planned in runs} == {2**17}
        value_counts = [len(line.split()) for line in experiment.published]
        assert value_counts in ([], [len(experiment.columns) * len(experiment.metrics)] * len(experiment.rows))
    assert len(get_pending_runs([plan_experiment(experiments["sdm-table5"], (0,), 1, Config(), tmp_path)])) == 2


def make_reproduce_flags(name, dataset, directory):
    (directory / "tiny.toml").write_text('labels_per_class = 1\nbatch_size = 2\ndevice = "cpu"')
    data = ["--data-dir", write_preset_data(dataset, directory / "data")]
    return [name, *data, "--arch", "small", "--seeds", 0, 1, "--config", directory / "tiny.toml", "--out", directory]


@pytest.mark.parametrize(
    ("name", "dataset", "runs", "published"),
    [
        ("sdm-table5", "cifar100", 4, "(78.4)"),
        pytest.param("pot-table4", "cifar10", 18, "", marks=pytest.mark.slow),
        ("pot-table6", "cifar10", 6, "(138)"),
    ],
)
def test_reproduce_writes_results_and_skips_finished_runs(
    tmp_path, capsys, monkeypatch, name, dataset, runs, published
):
    monkeypatch.setattr(
        "sdm_fast.pipeline.results.render_report", lambda _: ""
    )  # Rendering would dominate the run time.
    flags = [*make_reproduce_flags(name, dataset, tmp_path), "--fraction", 4e-6]
    call_main(reproduce.main, *flags)
    out, err = capsys.readouterr()
    assert err.startswith(f"{runs} runs to do: about")
    assert "Not a reproduction" in out
    assert published in out
    assert " ± " in out.splitlines()[6]
    assert {row["seeds"] for row in read_csv_rows(tmp_path / f"{name}.csv")} == {"2"}
    assert (tmp_path / f"{name}.svg").exists() == (not published)

    call_main(reproduce.main, *flags)
    second_output = capsys.readouterr()
    assert second_output.err.startswith("0 runs to do")
    assert second_output.out == out


def test_reproduce_dry_run_lists_runs_and_one_day_fraction(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(StepTimer, "get_step_seconds", lambda *_: 0.5)
    flags = [*make_reproduce_flags("sdm-table5", "cifar100", tmp_path), "--dry-run"]
    call_main(reproduce.main, *flags)
    *runs, total = capsys.readouterr().out.splitlines()
    assert len(runs) == 4
    assert runs[0].startswith("sdm-table5, POT, seed 0: 524,288 steps, 72.8 h")
    assert not list(tmp_path.glob("*/run.json"))

    fraction = re.search(r"--fraction (\S+) would fit in a day", total)[1]
    call_main(reproduce.main, *flags, "--fraction", fraction)
    assert capsys.readouterr().out.endswith("about 23.9 h of training on cpu, plus evaluation\n")
