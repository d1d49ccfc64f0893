"""`make gpu-check`: test, benchmark and train on this machine's GPU, offline and within eight minutes of the build.

The parts run in priority order, each in its own subprocess and with its own time budget, so a failure or a slow
compilation affects no other part. Unused time carries over to the next part.
"""

# This module does not import sdm_fast, which may not be built yet.
import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
DEFAULT_PAGE = ROOT / "docs/gpu.md"
RESULTS_DIRECTORY = ROOT / "bench/results"

# The other tests need libraries that a GPU machine may not have installed.
GPU_TESTS = [
    "tests/ops",
    "tests/kernels",
    "tests/engine/test_step.py",
    "tests/models/test_inference.py",
    "tests/pipeline/test_gpu_features.py",
]

DEFAULT_MINUTES = 8
BUILD_TIMEOUT_SECONDS = 600  # Every part needs the build, so its time does not count against --minutes.
MAX_TEST_WORKERS = 8
PASSED = "passed"
FAILED = "failed"
TIMED_OUT = "timed out"

# GPU architectures, as in "sm_75".
TURING = 75  # the oldest that the Triton solver supports
AMPERE = 80  # the oldest that torch.compile supports

# Prints the fields of `Machine`. It runs in a subprocess, so that this process creates no CUDA context.
_PROBE_SCRIPT = """
import json, torch
name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
major, minor = torch.cuda.get_device_capability() if name else (0, 0)
try:
    from sdm_fast.ops import native
    module = native.module.__file__ if not name or native.is_cuda_usable(torch.device("cuda")) else ""
except ImportError:
    module = ""
print(json.dumps([name, 10 * major + minor, module]))
"""


class Machine(NamedTuple):
    gpu_name: str  # empty without a GPU
    architecture: int  # compute capability, such as 90; 0 without a GPU
    module: str  # path of the extension module; empty if it is missing or does not support this GPU

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_name else "cpu"


class Part(NamedTuple):
    name: str
    budget_seconds: int  # minimum time available to the part at the default --minutes
    arguments: list[str]  # passed to the Python interpreter
    compiles: bool = False  # If True, the part mostly compiles, and a timeout is not a failure.
    min_architecture: int = 0


def list_parts(tiny: bool, results_directory: Path) -> list[Part]:
    """Returns the parts in priority order: correctness, ops, training step, files, then those that compile."""
    tests = ["-m", "pytest", "-v", "-m", "gpu"]
    training = ["-m", "sdm_fast.train", "--out", str(results_directory / "run")]
    ops = ["-m", "pytest", "-q", "bench"]
    step = ["-m", "bench.step"]
    launch_settings = ["-m", "bench.launch_settings"]
    if tiny:
        tests += ["tests/ops/test_gpu.py", "-k", "dsa and not streamed and not large"]
        training += ["--steps", "5", "--batch-size", "4"]
        launch_settings += ["--tiny"]
    else:
        tests += [*GPU_TESTS, "-n", str(min(MAX_TEST_WORKERS, os.cpu_count() or 1))]
    return [
        Part("tests", 100, tests),
        Part("training", 30, training),
        Part("ops", 60, ops),
        Part("step", 45, step),
        Part("features", 70, ["-m", "bench.features"]),
        Part("score", 25, ["-m", "bench.score"]),
        Part("compiled-step", 100, step, compiles=True, min_architecture=AMPERE),
        Part("launch-settings", 20, launch_settings, compiles=True, min_architecture=TURING),
        Part("compiled-rivals", 30, ops, compiles=True, min_architecture=AMPERE),
    ]


def compute_deadlines(parts: list[Part], total_seconds: float) -> list[float]:
    """Returns each part's deadline in seconds from the start, with the budgets scaled to sum to ``total_seconds``."""
    scale = total_seconds / sum(part.budget_seconds for part in parts) if parts else 0
    return [scale * sum(part.budget_seconds for part in parts[: index + 1]) for index in range(len(parts))]


def probe_machine() -> Machine:
    output = subprocess.run(
        [sys.executable, "-c", _PROBE_SCRIPT], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
    )
    return Machine(*json.loads(output.stdout.splitlines()[-1]))


def needs_build(machine: Machine) -> bool:
    if not machine.module:
        return True
    latest_source_mtime = max(source.stat().st_mtime for source in (ROOT / "csrc").rglob("*"))
    return latest_source_mtime > Path(machine.module).stat().st_mtime


def run_python(arguments: list[str], timeout_seconds: float, log_path: Path, environment: dict[str, str]) -> str:
    """Runs Python with its output redirected to ``log_path``, and returns PASSED, FAILED or TIMED_OUT."""
    command = [sys.executable, *arguments]
    with (
        log_path.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, cwd=ROOT, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            return PASSED if process.wait(timeout_seconds) == 0 else FAILED
        except subprocess.TimeoutExpired:
            return TIMED_OUT
        finally:
            # The command leads its own process group, so this also kills its workers.
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


class PartRunner:
    """Runs parts, and saves the results file after each one."""

    def __init__(self, machine: Machine, tiny: bool, results_directory: Path) -> None:
        self.machine = machine
        self.results_directory = results_directory
        self.rows: list[dict[str, object]] = []
        self.has_failed = False
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",  # The log stays complete if the part is killed.
            "BENCH_DEVICE": machine.device,
            "BENCH_TINY": "1" if tiny else "0",
            "BENCH_RESULTS": str(results_directory),
            "CUDAARCHS": "native",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would otherwise take most of the GPU's memory.
        }

    def run_part(self, part: Part, timeout_seconds: float) -> None:
        log_path = self.results_directory / f"{part.name}.log"
        environment = self.environment
        if self.machine.gpu_name:
            environment = environment | {"BENCH_COMPILED": "only" if part.compiles else "no"}
        start_time = time.monotonic()
        outcome = run_python(part.arguments, timeout_seconds, log_path, environment)
        is_allowed_timeout = part.compiles and outcome == TIMED_OUT
        self.has_failed |= outcome != PASSED and not is_allowed_timeout
        if outcome == PASSED and part.name == "training":
            final_metrics = log_path.read_text().splitlines()[-1]
            outcome += f": {final_metrics}"
        self.record_outcome(part, outcome, time.monotonic() - start_time)

    def record_outcome(self, part: Part, outcome: str, seconds: float | None = None) -> None:
        self.rows.append({"part": part.name, "outcome": outcome, "seconds": seconds})
        document = {"machine": self.machine.gpu_name or "the CPU", "rows": self.rows}
        (self.results_directory / f"{self.machine.device}-check.json").write_text(json.dumps(document))
        print(f"{part.name}: {outcome}", flush=True)

    def render_tables(self, page: Path) -> None:
        script = "import pathlib, sys, bench.render; bench.render.update_page(pathlib.Path(sys.argv[1]))"
        subprocess.run([sys.executable, "-c", script, page], cwd=ROOT, env=self.environment, check=True)


def parse_options() -> argparse.Namespace:
    names = [part.name for part in list_parts(False, RESULTS_DIRECTORY)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument(
        "--minutes", type=float, default=DEFAULT_MINUTES, help="total time budget of all parts, in minutes"
    )
    parser.add_argument("--tiny", action="store_true", help="smoke test at tiny sizes, with or without a GPU")
    parser.add_argument("--results", type=Path, help="output directory for logs and metrics")
    parser.add_argument("--page", type=Path, help="Markdown file whose tables are updated")
    options = parser.parse_args()
    # Timings at tiny sizes are meaningless, so they go to a separate directory with a copy of the page.
    options.results = (options.results or (RESULTS_DIRECTORY / "tiny" if options.tiny else RESULTS_DIRECTORY)).resolve()
    options.results.mkdir(parents=True, exist_ok=True)
    if options.page is None:
        options.page = Path(shutil.copy(DEFAULT_PAGE, options.results)) if options.tiny else DEFAULT_PAGE
    return options


def main() -> int:
    """Runs the parts, updates the tables of --page, and returns the exit status."""
    options = parse_options()
    machine = probe_machine()
    if not machine.gpu_name and not options.tiny:
        sys.exit("gpu-check: torch finds no GPU")
    shutil.rmtree(options.results / "run", ignore_errors=True)
    runner = PartRunner(machine, options.tiny, options.results)
    print(f"On {machine.gpu_name or 'the CPU'}. Writing logs to {options.results}", flush=True)

    if needs_build(machine) and not options.tiny:
        install = ["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--editable", "."]
        install.append("--ignore-requires-python")  # GPU machines often have an older Python version.
        runner.run_part(Part("build", BUILD_TIMEOUT_SECONDS, install), BUILD_TIMEOUT_SECONDS)
        if runner.has_failed:
            return 1

    requested_parts = [part for part in list_parts(options.tiny, options.results) if part.name in options.only]
    supported_parts = [part for part in requested_parts if machine.architecture >= part.min_architecture]
    start_time = time.monotonic()
    for part, deadline in zip(supported_parts, compute_deadlines(supported_parts, 60 * options.minutes)):
        runner.run_part(part, start_time + deadline - time.monotonic())
    for part in requested_parts:
        if part not in supported_parts:
            runner.record_outcome(part, f"skipped: it needs a GPU of sm_{part.min_architecture} or later")
    runner.render_tables(options.page.resolve())
    return 1 if runner.has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
