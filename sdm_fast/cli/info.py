"""``sdm-fast info``: show the build configuration, and the backend of each op."""

import importlib.metadata
import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sdm_fast import __version__, process
from sdm_fast.cli.common import parse_options, run_as_command

if TYPE_CHECKING:
    import torch

_TRANSPORT_SHAPES = ((128, 64), (4096, 1024))  # a training batch, and a whole dataset


@dataclass(frozen=True)
class Options:
    """Show the versions, the kernels that were built, and the backend that each op selects on each device.

    Example: sdm-fast info
    """


def _collect_backends(device: "torch.device") -> dict[str, str]:
    import torch

    from sdm_fast.ops import augment, matrix, transport

    backends: dict[str, str] = {}
    for row_count, column_count in _TRANSPORT_SHAPES:
        name = f"dsa_scores, pot_scores at {row_count} x {column_count}"
        backends[name] = transport.select_backend("auto", device, torch.float32, row_count, column_count, d=128)
    backends["mcr_loss, matrix_log series"] = matrix.select_backend("auto", device, torch.float32)
    augment_backend = augment.select_backend("auto", device)
    if augment_backend == "reference" and device.type == "cuda":
        backends["augmentation"] = f"{augment.select_backend('auto', torch.device('cpu'))}, with prefetch"
    else:
        backends["augmentation"] = augment_backend
    return {f"{device}: {name}": backend for name, backend in backends.items()}


def _describe_native_module() -> dict[str, str]:
    import torch

    from sdm_fast.ops import native

    if not native.IS_BUILT:
        return {
            "CPU kernels": f"not built: {native.MISSING_MODULE_REASON}",
            "CUDA kernels": "not built",
            "to build them": native.INSTALL_HINT,
        }
    return {
        "CPU kernels": f"{native.module.get_instruction_sets()[0]}, {torch.get_num_threads()} threads",
        "CUDA kernels": native.module.CUDA_BUILD_INFO or "not built (no nvcc, or SDM_FAST_CUDA=off)",
    }


def collect_build_info() -> dict[str, str]:
    """Return the lines of the command's output, as a mapping from name to value."""
    import torch

    from sdm_fast.ops import backends

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    build_info = {
        "sdm_fast": __version__,
        "torch": torch.__version__,
        "triton": importlib.metadata.version("triton") if importlib.util.find_spec("triton") else "not installed",
        **_describe_native_module(),
        "GPUs": ", ".join(torch.cuda.get_device_name(gpu) for gpu in gpus) or "none",
    }
    if reason := backends.get_triton_environment_error():
        build_info["Triton kernels"] = f"not used: {reason}"
    for device in (torch.device("cpu"), *gpus):
        build_info |= _collect_backends(device)
    return build_info


@run_as_command()
def main(arguments: list[str] | None = None) -> None:
    """Run the command with ``arguments``, by default ``sys.argv[1:]``."""
    parse_options(Options, "info", arguments)
    process.configure_threads()
    build_info = collect_build_info()
    name_width = max(map(len, build_info))
    for name, value in build_info.items():
        print(f"{name:{name_width}}  {value}")
