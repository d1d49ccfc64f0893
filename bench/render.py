"""Writes the benchmark results between their markers in the docs: `python -m bench.render`.

A speedup is a baseline's time divided by that of sdm_fast. Each table leads with the speedup over the fastest baseline.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from bench.result_table import RESULTS_DIRECTORY, SDM_FAST, Row
from sdm_fast.utils.atomic_io import write_file

DEFAULT_PAGE = Path(__file__).parents[1] / "docs/performance.md"
GPU_PAGE = DEFAULT_PAGE.with_name("gpu.md")

_SPEEDUP_TITLE = "speedup over the fastest baseline"
_COMPARISON_TITLES = (_SPEEDUP_TITLE, "ours", "fastest baseline", "baseline time")
_BASELINE_TRAINERS = ("baseline", "baseline, bf16", "baseline, compiled")
_UNCOMPILED_TRAINER = f"{SDM_FAST}, not compiled"
_STEP_PARTS = ("network", "augmentation", "optimizer")


def _format_number(value: float) -> str:
    """Format ``value`` with three significant digits, or as an integer if it is 100 or more."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _format_time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 1:
        return f"{_format_number(seconds)} s"
    if seconds >= 1e-3:
        return f"{_format_number(seconds * 1e3)} ms"
    return f"{_format_number(seconds * 1e6)} µs"


def _format_ratio(numerator: float | None, denominator: float | None) -> str:
    if numerator is None or denominator is None:
        return ""
    return f"{_format_number(numerator / denominator)}×"


def _format_table(header: list[str], body: list[list[str]]) -> str:
    """Return a Markdown table, or an empty string if ``body`` is empty."""
    if not body:
        return ""
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, separator, *body])


def format_op_results(rows: list[Row]) -> str:
    """Format `pytest bench`: each case against its fastest baseline, and then every implementation."""
    rows_by_case: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_case.setdefault(row["case"], []).append(row)

    summary = []
    details = []
    for case, case_rows in rows_by_case.items():
        our_seconds = next((row["seconds"] for row in case_rows if row["implementation"] == SDM_FAST), None)
        baselines = [row for row in case_rows if not row["implementation"].startswith(SDM_FAST)]
        if baselines:
            fastest = min(baselines, key=lambda row: row["seconds"])
            speedup = _format_ratio(fastest["seconds"], our_seconds)
            baseline_cells = [fastest["implementation"], _format_time(fastest["seconds"])]
            summary.append([case, speedup, _format_time(our_seconds), *baseline_cells])
        for row in case_rows:
            title = case if row is case_rows[0] else ""
            ratio = _format_ratio(row["seconds"], our_seconds)
            error = "" if row["error"] is None else f"{row['error']:.0e}"
            details.append([title, row["implementation"], _format_time(row["seconds"]), ratio, error])

    summary_table = _format_table(["op", *_COMPARISON_TITLES], summary)
    details_table = _format_table(["op", "implementation", "time", "ratio to ours", "L1 error"], details)
    return "\n".join(table for table in (summary_table, details_table) if table)


def format_sweep_results(rows: list[Row]) -> str:
    """Format `python -m bench.sweep`."""
    body = [
        [
            f"{row['m']:,} × {row['n']:,} × {row['d']}",
            "with backward" if row["backward"] else "forward",
            _format_ratio(row["baseline_seconds"], row["seconds"]),
            _format_time(row["seconds"]),
            row["baseline"],
            _format_number(row["seconds"] / row["gemm_seconds"]),
        ]
        for row in rows
    ]
    return _format_table(["M × N × d", "pass", _SPEEDUP_TITLE, "ours", "fastest baseline", "ours / cost GEMM"], body)


def format_variant_results(rows: list[Row]) -> str:
    """Format `python -m bench.variants`."""
    body = [
        [
            row["case"],
            row["shape"],
            _format_ratio(row["baseline_seconds"], row["seconds"]),
            _format_time(row["seconds"]),
            _format_number(row["seconds"] / row["gemm_seconds"]),
        ]
        for row in rows
    ]
    return _format_table(["case", "shape", "speedup over `exp` once", "ours", "ours / float32 cost GEMM"], body)


def _plot_sweep(rows: list[Row], output_path: Path) -> None:
    curves = (
        ("baseline_seconds", "fastest baseline", "s-"),
        ("seconds", SDM_FAST, "o-"),
        ("gemm_seconds", "one cost GEMM at the peak rate", "k:"),
    )
    figure = Figure((9, 3.4), layout="constrained")
    for axes, with_backward in zip(figure.subplots(1, 2, sharey=True), (False, True)):
        panel_rows = [row for row in rows if row["backward"] == with_backward]
        for key, label, style in curves:
            points = sorted((row["m"] * row["n"] * row["d"], row[key]) for row in panel_rows)
            sizes = [size for size, _ in points]
            times = [seconds for _, seconds in points]
            axes.loglog(sizes, times, style, label=label)
        axes.set(title="with backward" if with_backward else "forward", xlabel="M · N · d", ylabel="seconds")
    figure.axes[0].legend(frameon=False)
    figure.savefig(output_path, dpi=90)


def format_step_results(rows: list[Row]) -> str:
    """Format `python -m bench.step`: the sdm_fast step, the other trainers' steps, and the parts of the former."""
    body = []
    for row in rows:
        # On a GPU the default step is compiled, which is measured last or not at all.
        our_name = SDM_FAST if SDM_FAST in row else _UNCOMPILED_TRAINER
        our_seconds = row[our_name]
        baseline_seconds = min((row[name] for name in _BASELINE_TRAINERS if name in row), default=None)
        speedup = _format_ratio(baseline_seconds, our_seconds)
        body.append([f"{row['arch']}, {row['image_size']} px", speedup, our_name, _format_time(our_seconds), ""])
        for name in (_UNCOMPILED_TRAINER, *_BASELINE_TRAINERS, "sdm-bank"):
            if name in row and name != our_name:
                body.append(["", "", name, _format_time(row[name]), _format_ratio(row[name], our_seconds)])

        parts = {name: row[name] for name in _STEP_PARTS if name in row}
        if parts:
            parts["losses, DSA, MCR and the rest"] = max(0, our_seconds - sum(parts.values()))
        for name, seconds in parts.items():
            body.append(["", "", f"part of ours: {name}", _format_time(seconds), f"{seconds / our_seconds:.1%}"])
    return _format_table(["network", _SPEEDUP_TITLE, "trainer or part", "time per step", "ratio to ours"], body)


def format_profile_results(rows: list[Row]) -> str:
    """Format the profile of a step by kernel, from `python -m bench.step` on a GPU."""
    if not rows:
        return ""
    total = {"kernel": "total", **{key: sum(row[key] for row in rows) for key in ("launches", "seconds")}}
    body = [
        [
            row["kernel"],
            f"{row['launches']:g}",
            _format_time(row["seconds"]),
            f"{row['seconds'] / total['seconds']:.1%}",
        ]
        for row in [*rows, total]
    ]
    return _format_table([f"kernel ({rows[0]['step']})", "launches per step", "GPU time", "fraction"], body)


def format_workload_results(rows: list[Row]) -> str:
    """Format `python -m bench.own_data`, `bench.score` or `bench.features`.

    A row has ``workload`` and ``seconds``. It may also have either ``baseline`` and ``baseline_seconds``, or
    ``gemm_ratio``: ``seconds`` divided by the time of the workload's cost GEMM.
    """
    body = []
    for row in rows:
        our_time = _format_time(row["seconds"])
        if "gemm_ratio" in row:
            our_time += f" ({_format_number(row['gemm_ratio'])} cost GEMMs)"
        baseline_seconds = row.get("baseline_seconds")
        speedup = _format_ratio(baseline_seconds, row["seconds"])
        body.append([row["workload"], speedup, our_time, row.get("baseline", ""), _format_time(baseline_seconds)])
    return _format_table(["workload", *_COMPARISON_TITLES], body)


def format_command_results(rows: list[Row]) -> str:
    """Format `python -m bench.commands`."""
    body = [
        [
            row["workload"],
            f"{row['file_count']:,}" if "file_count" in row else "",
            _format_time(row["seconds"]),
            _format_ratio(row.get("import_torch_ratio"), 1),
        ]
        for row in rows
    ]
    return _format_table(["command or call", "files", "time", "relative to `import torch`"], body)


def format_inference_results(rows: list[Row]) -> str:
    """Format `python -m bench.inference`. A row with ``min_cosine`` runs the same network as the first row."""
    body = []
    for row in rows:
        comparison = ["", ""]
        if "min_cosine" in row:
            speedup = _format_ratio(row["images_per_second"], rows[0]["images_per_second"])
            comparison = [speedup, f"{row['min_cosine']:.4f}"]
        body.append([row["implementation"], f"{row['images_per_second']:.1f}", *comparison])
    comparison_titles = ["speedup over the float32 loop", "min cosine similarity to its features"]
    return _format_table(["implementation", "images per second", *comparison_titles], body)


def format_scale_results(rows: list[Row]) -> str:
    """Format `python -m bench.scale`, with a row per command and a column per file count."""
    file_counts = sorted({row["file_count"] for row in rows})
    cells_by_command: dict[str, list[str]] = {}
    for row in rows:
        cell = f"{_format_time(row['seconds'])}, {row['peak_bytes'] / 1e9:.2f} GB"
        cells_by_command.setdefault(row["command"], []).append(cell)
    header = ["command", *(f"{count:,} files" for count in file_counts)]
    return _format_table(header, [[command, *cells] for command, cells in cells_by_command.items()])


def format_launch_results(rows: list[Row]) -> str:
    """Format `python -m bench.launch_settings`. A speedup above 1 means that the value is faster than the default."""
    body = []
    for row in rows:
        speedup = row.get("outcome") or _format_ratio(row.get("default_seconds"), row.get("seconds"))
        body.append([row["setting"], row["value"], row["workload"], _format_time(row.get("seconds")), speedup])
    return _format_table(["setting", "value", "workload", "time", "speedup over the default"], body)


def format_check_results(rows: list[Row]) -> str:
    """Format `make gpu-check`."""
    body = [[row["part"], row["outcome"], _format_time(row["seconds"])] for row in rows]
    return _format_table(["part", "outcome", "time"], body)


FORMATTERS: dict[str, Callable[[list[Row]], str]] = {
    "ops": format_op_results,
    "sweep": format_sweep_results,
    "variants": format_variant_results,
    "step": format_step_results,
    "step-profile": format_profile_results,
    "features": format_workload_results,
    "own_data": format_workload_results,
    "score": format_workload_results,
    "commands": format_command_results,
    "inference": format_inference_results,
    "scale": format_scale_results,
    "launch-settings": format_launch_results,
    "check": format_check_results,
}


def _replace_block(text: str, marker: str, content: str) -> str:
    """Replace the text between ``<!-- marker -->`` and the next ``<!-- end -->`` with ``content``."""
    block = f"<!-- {marker} -->\n{content}<!-- end -->"
    # The replacement is a function, so that `re` does not interpret backslashes in the block.
    return re.sub(rf"<!-- {marker} -->.*?<!-- end -->", lambda _: block, text, flags=re.DOTALL)


def update_page(page: Path, results_directory: Path = RESULTS_DIRECTORY) -> None:
    """Rewrite the block of each result file ``<device>-<benchmark>.json`` in ``page``. Empty results are skipped."""
    text = page.read_text("utf-8")
    for path in sorted(results_directory.glob("*.json")):
        results = json.loads(path.read_bytes())
        if not results["rows"]:
            continue
        _device, _, benchmark = path.stem.partition("-")
        content = f"On {results['machine']}.\n\n{FORMATTERS[benchmark](results['rows'])}"
        if benchmark == "sweep":
            plot_path = page.with_name(f"{path.stem}.png")
            _plot_sweep(results["rows"], plot_path)
            content += f"\n![Time against size]({plot_path.name})\n"
        text = _replace_block(text, path.stem, content)
    write_file(page, text)


if __name__ == "__main__":
    update_page(DEFAULT_PAGE)
    update_page(GPU_PAGE)
