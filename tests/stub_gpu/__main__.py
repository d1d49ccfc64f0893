"""`make test-stub-gpu`: builds the stub GPU, and runs this directory's tests on each simulated architecture.

If arguments follow `--`, it runs Python with them on the stub instead:

    python -m tests.stub_gpu --card sm_75 -- -m pytest tests -m gpu
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.environment import is_ci
from tests.stub_gpu import build

MAX_CONCURRENT_JOBS = 2


class Job(NamedTuple):
    """One pytest process. It simulates one architecture, and either computes values or compiles kernels."""

    architecture: str
    compute_values: bool
    tests: list[str]  # files or test ids, relative to this directory


# Sorted by decreasing duration. A test runs on both architectures only if its code differs between them.
JOBS = [
    Job(
        "sm_90",
        True,
        [
            "test_gpu_check.py",
            "test_commands.py::test_score_and_predict_match_cpu",
            "../ops/test_kernel_check.py::test_gpu_op_replaces_incorrect_kernel_at_first_use",
            "../kernels/test_autotune.py",
            "../pipeline/test_gpu_features.py",
        ],
    ),
    Job("sm_75", True, ["test_stub.py", "test_replay.py", "test_commands.py", "test_gpu_check.py"]),
    Job("sm_90", False, ["test_capture.py", "test_compiled.py", "test_two_ranks.py"]),
    Job("sm_75", False, ["test_capture.py"]),
]


def run_job(job, build_directory):
    """Runs the job's tests, prints their output, and returns whether they passed."""
    tests = [os.path.normpath(build.STUB_DIRECTORY / test) for test in job.tests]
    command = [sys.executable, "-m", "pytest", "-q", "--durations=3", *tests]
    environment = build.get_environment(build_directory, job.architecture, job.compute_values)
    process = subprocess.run(command, cwd=build.ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    title = f"The stub GPU as {job.architecture}, {'with values' if job.compute_values else 'with compiled kernels'}"
    print(title, process.stdout.decode(), sep="\n", flush=True)
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=["sm_75", "sm_90"], default="sm_90", help="the architecture to simulate")
    parser.add_argument("--no-values", action="store_true", help="compile and launch Triton kernels; compute no values")
    parser.add_argument("arguments", nargs="*", help="arguments for Python")
    options = parser.parse_args()
    unsupported_reason = build.get_unsupported_reason()
    if unsupported_reason and is_ci():
        print(f"error: CI must run the stub GPU, but {unsupported_reason}", file=sys.stderr)
        return 1
    if unsupported_reason:
        print(f"skipped the stub GPU: {unsupported_reason}")
        return 0

    with tempfile.TemporaryDirectory() as temporary_directory:
        build_directory = Path(temporary_directory)
        build.build_library(build_directory)
        if options.arguments:
            environment = build.get_environment(build_directory, options.card, compute_values=not options.no_values)
            return subprocess.run([sys.executable, *options.arguments], env=environment).returncode
        with ThreadPoolExecutor(MAX_CONCURRENT_JOBS) as pool:
            passed = list(pool.map(lambda job: run_job(job, build_directory), JOBS))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
