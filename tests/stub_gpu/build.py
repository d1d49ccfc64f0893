"""Builds the CUDA stub library, and the environment that makes a process load it.

This module imports neither torch nor sdm_fast, so that the parent process starts quickly.
"""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STUB_DIRECTORY = Path(__file__).parent
ROOT = STUB_DIRECTORY.parents[1]
LIBRARY = "libcuda.so.1"  # With the driver's soname, a dlopen of the driver also returns the stub.
CUDA_VERSION = "13"  # The stub implements this version's function signatures.

_TORCH_LIBRARIES = ("libtorch_cuda", "libtorch_cuda_linalg", "libc10_cuda", "libtorch_python", "libcaffe2_nvrtc")
_CUDA_CALL = re.compile(r"\b(?:__cuda|cuda|cublas|cudnn|cusolver|cusparse|nccl|cu[A-Z])\w+")
_COMPUTE_CALL = re.compile(r"(cublas|cusolver).*(gemm|Gemm|gemv|dot|trsm|potrf)(?!.*bufferSize)|cudnnBatchNorm")


def _get_torch_directory():
    return Path(importlib.util.find_spec("torch").origin).parent


def _run_command(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def get_unsupported_reason():
    """Returns the reason why the stub cannot run on this machine, or None if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not (_get_torch_directory() / "lib/libtorch_cuda.so").exists():
        return f"torch {importlib.metadata.version('torch')} is not a CUDA build"
    elf_headers = _run_command("objdump", "-p", _get_torch_directory() / "lib/libc10_cuda.so")
    if f"libcudart.so.{CUDA_VERSION}" not in elf_headers:
        return f"torch is not built for CUDA {CUDA_VERSION}"
    if not shutil.which("nvcc") or f"release {CUDA_VERSION}." not in _run_command("nvcc", "--version"):
        return f"it needs nvcc {CUDA_VERSION} on the PATH"
    return None


def _generate_default_stubs():
    """Returns C source with a weak, succeeding definition of each CUDA function that torch or Triton calls."""
    libraries = [_get_torch_directory() / f"lib/{name}.so" for name in _TORCH_LIBRARIES]
    names = set(_CUDA_CALL.findall(_run_command("nm", "--dynamic", "--undefined-only", *libraries)))
    # Triton compiles its launcher at run time against this header.
    driver_header = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include/cuda.h"
    for name in re.findall(r"CUDAAPI (cu\w+)", driver_header.read_text()):
        names |= {name, f"{name}_v2"}

    lines = ["int stub_compute(const char*);"]
    for name in sorted(names):
        result = f'stub_compute("{name}")' if _COMPUTE_CALL.match(name) else "0"
        lines.append(f"__attribute__((weak)) int {name}() {{ return {result}; }}")
    return "\n".join(lines)


def _compile_source(source, build_directory):
    object_file = build_directory / f"{source.stem}.o"
    # No device code runs, so nvcc only generates unoptimized PTX.
    device_flags = ["-arch=compute_75", "-code=compute_75", "-Xcicc", "-O0"] if source.suffix == ".cu" else []
    _run_command("nvcc", "-c", "-Xcompiler", "-fPIC", *device_flags, "-I", ROOT / "csrc", source, "-o", object_file)
    return object_file


def build_library(build_directory):
    default_stubs = build_directory / "default_stubs.c"
    default_stubs.write_text(_generate_default_stubs())
    sources = [*STUB_DIRECTORY.glob("library/*.cu"), *STUB_DIRECTORY.glob("library/*.cpp"), default_stubs]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda source: _compile_source(source, build_directory), sources))
    _run_command("g++", "-shared", *objects, f"-Wl,-soname,{LIBRARY}", "-o", build_directory / LIBRARY)


def get_environment(build_directory, architecture, compute_values):
    """Returns the environment in which a Python process and its subprocesses load the stub.

    Args:
        build_directory: The directory that was passed to ``build_library``.
        architecture: "sm_75" or "sm_90".
        compute_values: Whether the CPU computes each op's result. If False, Triton kernels are compiled and launched.
    """
    search_path = [str(STUB_DIRECTORY / "site"), str(ROOT), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "LD_PRELOAD": str(build_directory / LIBRARY),
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "STUB_GPU": architecture,
        "STUB_GPU_VALUES": str(int(compute_values)),
        "TRITON_INTERPRET": str(int(compute_values)),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's own Triton kernels cannot be interpreted.
        "TRITON_LIBCUDA_PATH": str(build_directory),
        # The stub's timings are constants, so only some tests autotune, and not into the user's caches.
        "SDM_FAST_AUTOTUNE": "0",
        "TRITON_CACHE_DIR": str(build_directory / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(build_directory / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(build_directory),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
