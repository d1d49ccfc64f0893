"""Cross-compiles every Triton launch of the ops without a GPU, and prints the resource usage of each.

    python -m tests.kernels.compile_triton 90

The argument is the compute capability, and the output is one line of JSON per compiled kernel specialization.
Launches are intercepted, so each kernel gets the argument types and divisibility hints of a real call.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from sdm_fast import matrix_log, mcr_loss  # noqa: F401 (importing them registers their ops)
from sdm_fast.kernels import launch
from sdm_fast.kernels.batch_norm import batch_norm_backward, batch_norm_forward
from sdm_fast.kernels.launch import DeviceProperties
from sdm_fast.kernels.resize import resize_frames
from sdm_fast.kernels.sinkhorn.backward import ImplicitPlan
from sdm_fast.kernels.sinkhorn.solver import solve_sinkhorn

WARP_SIZE = 32
MIN_MCR_ARCHITECTURE = 80

GIB = 2**30
DEVICES = {
    75: DeviceProperties((7, 5), sm_count=40, max_shared_bytes=64 * 1024, memory_bytes=15 * GIB),  # T4
    86: DeviceProperties((8, 6), sm_count=72, max_shared_bytes=99 * 1024, memory_bytes=22 * GIB),  # A10
    90: DeviceProperties((9, 0), sm_count=132, max_shared_bytes=227 * 1024, memory_bytes=79 * GIB),  # H100
}

# Together, these cases cover every kind of reduction, small and large tiles, and sizes that are aligned, odd or 1.
SINKHORN_CASES = {
    # precision, m, n, d, partial, with_backward
    75: [("highest", 4096, 4096, 128, False, True)],
    86: [("highest", 8193, 8195, 100, True, True), ("high", 16384, 64, 8192, False, False)],
    90: [
        ("highest", 16384, 16384, 128, False, False),
        ("highest", 16384, 16384, 512, True, True),
        ("high", 1, 1, 1, True, False),
    ],
}
MCR_CASES = [
    # precision, row_count, d
    ("highest", 128, 2048),
    ("high", 129, 65),
    ("highest", 1, 1),
]
BATCH_NORM_CASES = [(32, torch.bfloat16), (130, torch.float32)]


def get_resource_usage(compiled):
    """Returns the resource usage of a compiled kernel. Register spills appear as a nonzero stack size in bytes."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


def intercept_launches(target):
    """Patches launches to compile the kernel for ``target`` and print its resource usage instead of running it."""
    backend = make_backend(target)
    compiled_variants = set()

    def compile_kernel(kernel, *args, grid, warmup, **kwargs):
        assert kwargs["enable_fp_fusion"]  # Without it, Triton warns, and later versions disable FMA contraction.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        variant = (kernel.__name__, str(specialization), str(options))
        if variant in compiled_variants:
            return
        compiled_variants.add(variant)

        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, target, options.__dict__)
        print(json.dumps({"kernel": kernel.__name__, **get_resource_usage(compiled)}))

    JITFunction.run = compile_kernel


def launch_sinkhorn(cases):
    for precision, m, n, d, partial, with_backward in cases:
        torch.set_float32_matmul_precision(precision)
        x = torch.ones(1, m, d)
        y = torch.ones(1, n, d)
        a = torch.ones(1, m)
        b = torch.ones(1, n)
        solve_sinkhorn(x, y, a, b, None, partial, tau_or_k=2.0, eps=0.01, tol=1e-4, max_iter=8, allow_sync=False)
        if with_backward:
            plan = ImplicitPlan(x, y, potentials=b, eps=0.01)
            plan.compute_column_sums(a)
            plan.compute_normalized_gradients(a, a, a, lam=b)


def launch_mcr():
    # The public functions reject the Triton backend for CPU tensors, so the registered ops are called directly.
    lam = gamma = mu = 1.0
    order = 4
    for precision, row_count, d in MCR_CASES:
        torch.set_float32_matmul_precision(precision)
        z = torch.ones(row_count, d, requires_grad=True)
        loss, *_ = torch.ops.sdm_fast.mcr(z, z, lam, gamma, mu, order, "triton")
        loss.backward()

    matrices = torch.ones(2, 32, 32, requires_grad=True)
    torch.ops.sdm_fast.log_series(matrices, None, order, "triton").sum().backward()


def launch_batch_norm():
    for channel_count, dtype in BATCH_NORM_CASES:
        x = torch.ones(8, channel_count, 32, 32, dtype=dtype)
        vector = torch.ones(channel_count)
        _, _, statistics = batch_norm_forward(
            x, x, vector, vector, vector, vector, momentum=1.0, eps=1e-5, negative_slope=0.1
        )
        batch_norm_backward(x, x, x, statistics, vector, vector, negative_slope=0.1)


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    intercept_launches(GPUTarget("cuda", architecture, WARP_SIZE))
    launch.get_device_properties = lambda device: DEVICES[architecture]
    launch_sinkhorn(SINKHORN_CASES[architecture])
    if architecture >= MIN_MCR_ARCHITECTURE:
        launch_mcr()
        launch_batch_norm()
        resize_frames(torch.zeros(64, dtype=torch.uint8), frame_count=2, size=224)
