"""Run the CUDA kernels' source in a CPU emulator under sanitizers, and compile it with nvcc."""

import math
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from sdm_fast import dsa_scores, pot_scores
from sdm_fast.ops.augment import apply_augment_params
from sdm_fast.ops.transport import get_default_tolerance
from sdm_fast.reference.augment import OPS, PARAM_NAMES
from tests.ops.support import compute_l1_error, make_clusters

CSRC_DIRECTORY = Path(__file__).parents[2] / "csrc"
EMULATOR_SOURCE = Path(__file__).with_name("cuda_on_cpu") / "main.cpp"
# Values of -fsanitize. ThreadSanitizer and AddressSanitizer cannot be combined in one build.
TSAN = "thread"
ASAN = "address,undefined"
MAX_ITER = 500

pytestmark = [
    pytest.mark.gpu_build,
    pytest.mark.xdist_group("cuda-source"),
    pytest.mark.skipif(
        (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the emulator needs x86 Linux"
    ),
]


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    """Build the emulator with each sanitizer, and return a function that runs one kernel in it."""
    build_directory = tmp_path_factory.mktemp("emulator")
    for sanitizer in (TSAN, ASAN):
        flags = [
            "-std=c++17",
            "-O1",
            "-pthread",
            f"-fsanitize={sanitizer}",
            "-fno-sanitize-recover=all",
            f"-I{CSRC_DIRECTORY}",
        ]
        subprocess.run(["g++", *flags, EMULATOR_SOURCE, "-o", build_directory / sanitizer], check=True)

    def run_kernel(sanitizer, kernel, options, arrays, skip_barrier=None):
        """Run the kernel, and return its concatenated outputs as one flat tensor."""
        arguments = [f"{name}={float(value)}" for name, value in options.items()]
        # ThreadSanitizer fails to start under high-entropy ASLR, which `setarch -R` disables.
        command = ["setarch", "-R", build_directory / sanitizer, kernel, *arguments]
        data = b"".join(array.contiguous().numpy().tobytes() for array in arrays if array is not None)
        environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
        if skip_barrier is not None:
            environment["SKIP_BARRIER"] = str(skip_barrier)

        process = subprocess.run(command, input=data, capture_output=True, timeout=300, env=environment)
        assert process.returncode == 0, process.stderr.decode()[:3000]
        dtype = np.float64 if kernel == "float64" else np.float32
        return torch.from_numpy(np.frombuffer(process.stdout, dtype).copy())

    return run_kernel


def run_sinkhorn(
    emulate,
    sanitizer,
    x,
    y,
    a=None,
    b=None,
    init=None,
    k=None,
    tau=0.01,
    eps=0.01,
    log=False,
    max_iter=MAX_ITER,
    skip_barrier=None,
):
    """Solve DSA, or partial transport if ``k`` is given. Return the scores, iteration counts and residuals."""
    batch_size = x.shape[:-2].numel()
    m, d = x.shape[-2:]
    n = y.shape[-2]
    partial = k is not None
    options = {
        "batch_size": batch_size,
        "m": m,
        "n": n,
        "d": d,
        "partial": partial,
        "tau_or_k": k if partial else tau,
        "eps": eps,
        "tol": get_default_tolerance(x.dtype, eps),
        "max_iter": max_iter,
        "log": log,
        "has_a": a is not None,
        "has_b": b is not None,
        "has_init": init is not None,
    }
    kernel = str(x.dtype).removeprefix("torch.")
    outputs = emulate(sanitizer, kernel, options, (x, y, a, b, init), skip_barrier)
    scores, _potentials, stats = outputs.split([batch_size * m, batch_size * n, batch_size * 2])
    iterations, residuals = stats.view(batch_size, 2).unbind(1)
    return scores.view(x.shape[:-1]), iterations, residuals


def make_weights(count, zero_count):
    """Return ``count`` random weights, of which the first ``zero_count`` are zero."""
    return torch.cat([torch.zeros(zero_count), torch.rand(count - zero_count) + 0.1])


# Each case is a factory for (x, y, options), called after the test is seeded.
CASES = {
    "training size": lambda: (torch.randn(128, 128), torch.randn(64, 128), {}),
    "partial tiles": lambda: (torch.randn(129, 100), torch.randn(65, 100), {}),
    "wide": lambda: (torch.randn(3, 8), torch.randn(131, 8), {}),
    "batched log scores": lambda: (torch.randn(2, 3, 7), torch.randn(2, 5, 7), {"log": True}),
    "single element": lambda: (torch.randn(1, 1), torch.randn(1, 1), {}),
    "float64": lambda: (torch.randn(9, 20).double(), torch.randn(5, 20).double(), {}),
    "small eps rebuilds": lambda: (torch.randn(14, 2), torch.randn(9, 2), {"eps": 0.001, "tau": 0.05}),
    "zero weights": lambda: (
        torch.randn(40, 16),
        torch.randn(12, 16),
        {"a": make_weights(40, zero_count=33), "b": make_weights(12, zero_count=5)},
    ),
    "skewed weights": lambda: (
        torch.randn(20, 32),
        torch.randn(6, 32),
        {"a": torch.logspace(-12, 3, 20), "b": torch.ones(6)},
    ),
    "extreme scales and a zero row": lambda: (
        1e25 * torch.randn(8, 5) * torch.arange(8)[:, None],
        1e-25 * torch.randn(4, 5),
        {},
    ),
    "identical rows": lambda: (torch.ones(5, 3), torch.ones(7, 3), {}),
    "warm start": lambda: (torch.randn(10, 8), torch.randn(6, 8), {"init": torch.randn(6) / 3}),
    "partial clusters": lambda: (*make_clusters([4, 10, 6], [5, 2, 3]), {"k": 2.0, "eps": 0.05}),
}
RACE_CASES = ("partial tiles", "small eps rebuilds", "partial clusters")
# Tolerances for the relative L1 error. A small eps amplifies the rounding error of the cosines.
DEFAULT_TOLERANCE = 1e-4
TOLERANCE_BY_CASE = {"float64": 1e-10, "small eps rebuilds": 1e-3}


@pytest.mark.parametrize(
    ("sanitizer", "case"), [(ASAN, case) for case in CASES] + [(TSAN, case) for case in RACE_CASES]
)
def test_sinkhorn_kernel_matches_reference(emulate, sanitizer, case):
    x, y, options = CASES[case]()
    scores, iterations, _ = run_sinkhorn(emulate, sanitizer, x, y, **options)

    op = pot_scores if "k" in options else dsa_scores
    expected = op(x.double(), y.double(), backend="reference", **options)
    assert iterations.max() < MAX_ITER
    assert compute_l1_error(scores, expected) < TOLERANCE_BY_CASE.get(case, DEFAULT_TOLERANCE)


def test_sinkhorn_kernel_reports_nan_and_max_iter(emulate):
    x = torch.randn(2, 9, 4)
    y = torch.randn(2, 7, 4)
    x[0, 1, 1] = math.inf
    scores, iterations, residuals = run_sinkhorn(emulate, TSAN, x, y, max_iter=2)

    assert scores[0].isnan().all()
    assert scores[1].isfinite().all()
    assert iterations[1] == 2
    assert residuals[1] > 1e-4


def test_sinkhorn_kernel_fits_t4_shared_memory_at_training_size(emulate):
    t4_shared_bytes = 64 * 1024
    assert emulate(ASAN, "shared_bytes", {"m": 128, "n": 64}, ()).item() <= t4_shared_bytes


@pytest.mark.parametrize("barrier", [1, 2, 4, 8])
def test_emulator_detects_injected_missing_barrier(emulate, barrier):
    with pytest.raises(AssertionError, match="data race"):
        run_sinkhorn(emulate, TSAN, torch.randn(40, 8), torch.randn(20, 8), max_iter=2, skip_barrier=barrier)


def make_params_for_all_ops():
    """Return augmentation parameters in which each op occurs once as op1 and once as op2."""
    int_max = 2**31 - 1
    params = []
    for op in range(len(OPS)):
        view_params = {"flip": op % 2, "shift_x": 2, "shift_y": -1}
        view_params |= {"op1": op, "level1": -7, "op2": (op + 1) % len(OPS), "level2": 4}
        if op == 0:  # The bottom edge of this Cutout box overflows int32.
            view_params |= {"cut_x": -5, "cut_y": int_max, "cut_w": int_max, "cut_h": int_max}
        else:
            view_params |= {"cut_x": 3, "cut_y": 5, "cut_w": 8, "cut_h": 99}
        params.append([view_params[column] for column in PARAM_NAMES])
    return torch.tensor(params, dtype=torch.int32)


@pytest.mark.parametrize(("sanitizer", "shape"), [(TSAN, (17, 35, 3)), (ASAN, (19, 18, 1)), (ASAN, (2, 1, 3))])
def test_augment_kernel_matches_cpu_kernel(emulate, sanitizer, shape):
    params = make_params_for_all_ops()
    images = torch.randint(10, 240, (len(params), *shape)).byte()
    index = torch.randperm(len(params))
    options = dict(zip(("batch_size", "height", "width", "channels"), images.shape))
    views = emulate(sanitizer, "augment", options, (images, index, params)).view(images.shape)

    assert torch.equal(views.byte(), apply_augment_params(images, params, index=index))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_cuda_kernels_compile_without_register_spills(tmp_path, architecture):
    flags = ["-std=c++17", f"-arch={architecture}", "-cubin", "-Xptxas=-v", f"-I{CSRC_DIRECTORY}"]
    command = ["nvcc", *flags, CSRC_DIRECTORY / "cuda_launch.cu", "-o", tmp_path / "out"]
    ptxas_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    spills = re.findall(r"(\d+) bytes spill", ptxas_log)
    assert len(spills) >= 8  # Each of the four kernels reports spill stores and spill loads.
    assert set(spills) == {"0"}
    # An array that the compiler cannot keep in registers appears as a stack frame.
    assert set(re.findall(r"sinkhorn_kernel\w+\s+(\d+) bytes stack frame", ptxas_log)) == {"0"}
