"""The trainer's startup check of the CPU kernels. GPU kernels are checked at their first use."""

import torch

from sdm_fast.ops import augment, kernel_check, native
from sdm_fast.ops.backends import BackendRequest
from sdm_fast.ops.matrix import dispatch as matrix_dispatch
from sdm_fast.ops.transport import check as transport_check
from sdm_fast.ops.transport import dsa_scores, pot_scores

_CPU = torch.device("cpu")


def _measure_transport_error() -> float:
    x, y = kernel_check.generate_inputs(2, 1024, 48)
    weights = torch.linspace(1, 2, len(x))

    def solve_problems(backend: BackendRequest) -> list[torch.Tensor]:
        return [
            dsa_scores(x[:128], y[:64], backend=backend),  # A call without weights takes a fast path.
            dsa_scores(x, y[:320], a=weights, backend=backend),
            pot_scores(x[:128], y[:64], backend=backend),
        ]

    return kernel_check.compute_relative_error(solve_problems("auto"), solve_problems("reference"))


def check_ops(device: torch.device) -> None:
    """Compare each CPU kernel that training on ``device`` uses with its reference, which replaces it if they differ."""
    if not native.IS_BUILT:
        return
    augment.verify_kernels("cpu", _CPU)  # Without the CUDA kernels, a GPU's loader augments on the host.
    if device.type == "cpu":
        kernel_check.verify_kernel(transport_check.NAME, _CPU, _measure_transport_error)
        matrix_dispatch.verify_kernels("cpu", _CPU)
