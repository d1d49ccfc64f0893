"""Write an experiment's measured and published metrics as Markdown, CSV and a plot."""

import statistics
from pathlib import Path
from typing import NamedTuple

from sdm_fast.config import format_flag
from sdm_fast.experiments.catalog import Experiment
from sdm_fast.experiments.planning import ExperimentPlan, PlannedRun
from sdm_fast.runs.logs import read_log
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.outputs import CHART, REPORT, TABLE, Output
from sdm_fast.utils.tables import write_table


class _CellResult(NamedTuple):
    """One metric of one cell. The fields are the columns of the CSV file."""

    row: str
    column: str
    metric: str
    mean: float | None
    deviation: float | None
    seeds: int
    published: str
    published_deviation: str

    @property
    def heading(self) -> str:
        return f"{self.column} {self.metric}".strip()

    @property
    def text(self) -> str:
        measured = " ± ".join(f"{value:.1f}" for value in (self.mean, self.deviation) if value is not None) or "n/a"
        published = " ± ".join(value for value in (self.published, self.published_deviation) if value)
        return f"{measured} ({published})" if published else measured


def _read_metric(run: PlannedRun, metric: str) -> float | None:
    """Return a run's metric in the papers' unit, which is seconds or percent."""
    if metric == "seconds_per_1024_steps":
        step_times_ms = [record["ms_per_step"] for record in read_log(run.directory.log) if "ms_per_step" in record]
        return 1024 * statistics.median(step_times_ms) / 1000 if step_times_ms else None
    metrics = run.directory.read_metrics()
    value = metrics.get(metric) if metrics else None
    return 100 * value if isinstance(value, float) else None


def _aggregate_results(experiment: Experiment, plan: ExperimentPlan) -> list[_CellResult]:
    headings = [(column, metric) for column in experiment.columns for metric in experiment.metrics]
    results = []
    for row_index, row in enumerate(experiment.rows):
        published_row = experiment.published[row_index].split() if experiment.published else [""] * len(headings)
        for (column, metric), published in zip(headings, published_row, strict=True):
            values = [value for run in plan[row, column] if (value := _read_metric(run, metric)) is not None]
            mean = statistics.mean(values) if values else None
            deviation = statistics.stdev(values) if len(values) > 1 else None
            published_mean, _, published_deviation = published.partition("±")
            results.append(
                _CellResult(row, column, metric, mean, deviation, len(values), published_mean, published_deviation)
            )
    return results


def _format_caption(experiment: Experiment, runs: list[PlannedRun], overridden_options: list[str]) -> str:
    settings = runs[0].settings
    seed_count = format_count(len(runs), "seed")
    sentences = [f"{settings.arch}, {settings.steps:,} steps, mean ± standard deviation over {seed_count}."]
    if experiment.published:
        sentences.append("Published values are in parentheses.")
    else:
        sentences.append("No published values can be read from the paper's text.")
    if overridden_options:
        flags = ", ".join(map(format_flag, overridden_options))
        sentences.append(f"**Not a reproduction:** {flags} differs from the paper.")
    if experiment.note:
        sentences.append(experiment.note)
    return " ".join(sentences)


def _format_markdown_table(experiment: Experiment, results: list[_CellResult]) -> str:
    headings = list(dict.fromkeys(result.heading for result in results))
    lines = [["", *headings], ["---"] * (1 + len(headings))]
    for row in experiment.rows:
        lines.append([row, *(result.text for result in results if result.row == row)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _plot_sweep(experiment: Experiment, results: list[_CellResult]) -> bytes:
    from sdm_fast.report.charts import plot_curves  # imports matplotlib, which only sweeps need

    curves: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        if result.mean is not None:
            swept_value = experiment.rows[result.row][experiment.sweep]
            curves.setdefault(result.heading, []).append((swept_value, result.mean))
    return plot_curves(curves, experiment.sweep, "%", "log")


def write_experiment_results(
    experiment: Experiment, plan: ExperimentPlan, overridden_options: list[str], output_directory: Path
) -> str:
    """Write <name>.md and <name>.csv, and <name>.svg for a sweep. Return the Markdown.

    ``overridden_options`` names the options in which the runs deviate from the paper.
    """
    results = _aggregate_results(experiment, plan)
    caption = _format_caption(experiment, next(iter(plan.values())), overridden_options)
    name = experiment.name
    markdown = f"## {name}: {experiment.title}\n\n{caption}\n\n{_format_markdown_table(experiment, results)}"
    if experiment.sweep:
        Output(output_directory / f"{name}.svg", CHART, "reproduce").write(_plot_sweep(experiment, results))
        markdown += f"\n![{experiment.title}]({name}.svg)\n"
    write_table(Output(output_directory / f"{name}.csv", TABLE, "reproduce"), _CellResult._fields, results)
    Output(output_directory / f"{name}.md", REPORT, "reproduce").write(markdown)
    return markdown
