"""Type stubs for the extension module, csrc/bindings.cpp. csrc/kernel_params.h documents the shape of each array."""

from collections.abc import Sequence
from typing import type_check_only

# A pointer to contiguous memory that the caller keeps alive during the call, or 0 for null.
type _Address = int

INTERFACE_VERSION: int
CUDA_BUILD_INFO: str | None  # nvcc version and target architectures; None in a CPU-only build

@type_check_only
class TypedKernels:
    """The kernels for one floating-point type.

    ``device`` and ``stream_or_threads`` are -1 and the thread count on the CPU, or a GPU's index and CUDA stream.
    """

    def sinkhorn_forward(
        self,
        x: _Address,
        y: _Address,
        a: _Address,
        b: _Address,
        init: _Address,
        scores: _Address,
        potentials: _Address,
        stats: _Address,
        batch_size: int,
        m: int,
        n: int,
        d: int,
        partial: bool,
        tau_or_k: float,
        eps: float,
        tol: float,
        max_iter: int,
        log: bool,
        warn_on_max_iter: bool,
        budget_bytes: int,
        device: int,
        stream_or_threads: int,
        /,
    ) -> None: ...
    def compute_sinkhorn_scores(
        self,
        x: _Address,
        y: _Address,
        scores: _Address,
        m: int,
        n: int,
        d: int,
        partial: bool,
        tau_or_k: float,
        eps: float,
        tol: float,
        max_iter: int,
        log: bool,
        budget_bytes: int,
        thread_count: int,
        /,
    ) -> float: ...  # the residual
    def sinkhorn_backward(
        self,
        grad_output: _Address,
        x: _Address,
        y: _Address,
        a: _Address,
        b: _Address,
        scores: _Address,
        potentials: _Address,
        grad_x: _Address,
        grad_y: _Address,
        grad_a: _Address,
        grad_b: _Address,
        stats: _Address,
        batch_size: int,
        m: int,
        n: int,
        d: int,
        partial: bool,
        tau_or_k: float,
        eps: float,
        tol: float,
        max_iter: int,
        log: bool,
        budget_bytes: int,
        thread_count: int,
        /,
    ) -> None: ...
    def sinkhorn_fits_shared_memory(self, m: int, n: int, device: int, /) -> bool: ...  # only in a CUDA build
    def mcr_forward(
        self,
        z1: _Address,
        z2: _Address,
        centered: _Address,
        inverse_norms: _Address,
        combinations: _Address,
        coefficients: _Address,
        loss: _Address,
        batch_size: int,
        row_count: int,
        d: int,
        depth: int,
        mu: float,
        thread_count: int,
        /,
    ) -> None: ...
    def mcr_backward(
        self,
        z1: _Address,
        z2: _Address,
        centered: _Address,
        inverse_norms: _Address,
        combinations: _Address,
        grad_output: _Address,
        grad_z1: _Address,
        grad_z2: _Address,
        batch_size: int,
        row_count: int,
        d: int,
        shift_derivative: float,
        thread_count: int,
        /,
    ) -> None: ...
    def combine_matrices(
        self,
        stack: _Address,
        coefficients: _Address,
        out: _Address,
        term_count: int,
        output_count: int,
        batch_size: int,
        n: int,
        thread_count: int,
        /,
    ) -> None: ...

f32: TypedKernels
f64: TypedKernels

def augment_images(
    images: _Address,
    index: _Address,
    augment_params: _Address,
    byte_output: _Address,
    float_output: _Address,
    scratch: _Address,
    image_count: int,
    batch_size: int,
    height: int,
    width: int,
    channels: int,
    scale: Sequence[float],
    offset: Sequence[float],
    device: int,
    stream_or_threads: int,
    /,
) -> None: ...
def quantized_linear_forward(
    x: _Address,
    quantized_weight: _Address,
    scales: _Address,
    bias: _Address,
    out: _Address,
    row_count: int,
    in_features: int,
    out_features: int,
    thread_count: int,
    /,
) -> None: ...
def find_top_k(
    queries: _Address,
    candidates: _Address,
    values: _Address,
    indices: _Address,
    query_count: int,
    candidate_count: int,
    dim: int,
    k: int,
    thread_count: int,
    /,
) -> None: ...
def compute_squared_distances(
    queries: _Address,
    candidates: _Address,
    values: _Address,
    indices: _Address,
    query_count: int,
    candidate_count: int,
    dim: int,
    k: int,
    thread_count: int,
    /,
) -> bool: ...
def batch_norm_forward(
    tensors: Sequence[_Address],
    row_count: int,
    channels: int,
    negative_slope: float,
    residual: _Address,
    sum: _Address,
    output: _Address,
    eps: float,
    thread_count: int,
    /,
) -> None: ...
def batch_norm_backward(
    tensors: Sequence[_Address],
    row_count: int,
    channels: int,
    negative_slope: float,
    grad_output: _Address,
    grad_sum: _Address,
    grad_input: _Address,
    grad_affine: _Address,
    thread_count: int,
    /,
) -> None: ...
def convolve_winograd(
    shape: Sequence[int], input: _Address, weights: _Address, output: _Address, thread_count: int, /
) -> None: ...
def accumulate_winograd_weight_gradient(
    shape: Sequence[int], input: _Address, grad_output: _Address, partial_sums: _Address, worker_count: int, /
) -> None: ...
def pack_int8_weights(
    instruction_set: int,
    weights: _Address,
    packed: _Address,
    scales: _Address,
    out_features: int,
    in_features: int,
    thread_count: int,
    /,
) -> None: ...
def add_int8_attention(
    instruction_set: int,
    tokens: _Address,
    residual: _Address,
    parameters: Sequence[_Address],
    shape: Sequence[int],
    norm_eps: float,
    sizes: _Address,
    class_attention: _Address,
    query_count: int,
    thread_count: int,
    /,
) -> None: ...
def add_int8_mlp(
    instruction_set: int,
    tokens: _Address,
    residual: _Address,
    parameters: Sequence[_Address],
    shape: Sequence[int],
    norm_eps: float,
    thread_count: int,
    /,
) -> None: ...
def merge_tokens(
    instruction_set: int,
    tokens: _Address,
    sizes: _Address,
    class_attention: _Address,
    merged_tokens: _Address,
    merged_sizes: _Address,
    image_count: int,
    token_count: int,
    merged_count: int,
    width: int,
    thread_count: int,
    /,
) -> None: ...
def solve_exact_transport(
    cost: _Address,
    a: _Address,
    b: _Address,
    m: int,
    n: int,
    tau: float,
    max_pivots: int,
    parent: _Address,
    potentials: _Address,
    stats: _Address,
    /,
) -> None: ...
def is_cuda_usable(device: int, /) -> bool: ...  # only in a CUDA build
def get_instruction_sets() -> list[str]: ...
def get_int8_instruction_sets() -> list[str]: ...
def set_instruction_set(index: int, /) -> None: ...
def set_malloc_thresholds() -> None: ...
