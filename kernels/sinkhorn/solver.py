"""Log-domain Sinkhorn solver for problems of any size. csrc/sinkhorn/bfgs_step.h defines the math and the symbols.

An iteration is five launches: the row reduction (log-sum-exp, or LSE), the row masses, the column reduction, the
column sums, and the BFGS step, which also tests convergence. Logarithms are in base 2.

A small problem recomputes split-fp16 cosines in every reduction. A large problem runs approximate iterations, whose
cosines take one MMA instead of three or are read from a cache. In some iterations, a residual correction then
replaces the row reduction.

Each problem's phase is stored on the device, and kernels return early for problems that they do not apply to. The host
therefore enqueues the same launches in every iteration and does not have to synchronize.

Reference: Cuturi, "Sinkhorn Distances: Lightspeed Computation of Optimal Transport" (NeurIPS 2013).
"""

import math
import sys

import torch
import triton
from torch import Tensor

from sdm_fast.kernels.launch import ALIGNMENT, device_guard, get_max_registers, launch_kernel, requires_full_precision
from sdm_fast.kernels.sinkhorn import bfgs_step
from sdm_fast.kernels.sinkhorn import config as launch_config
from sdm_fast.kernels.sinkhorn.bfgs_step import PHASE_CORRECT, PHASE_DONE
from sdm_fast.kernels.sinkhorn.config import LaunchConfig
from sdm_fast.kernels.sinkhorn.cosines import LOG2_E
from sdm_fast.kernels.sinkhorn.cost_cache import CachedLogSumExp, build_cost_cache
from sdm_fast.kernels.sinkhorn.logsumexp import LogSumExp, RecomputedLogSumExp
from sdm_fast.kernels.sinkhorn.marginals import column_sums_kernel, get_combine_blocks, row_masses_kernel
from sdm_fast.kernels.sinkhorn.residual_correction import MIN_EPS, ResidualCorrection
from sdm_fast.kernels.sinkhorn.split_fp16 import get_padded_dim, split_fp16_hi_lo
from sdm_fast.kernels.sinkhorn.tuning import TileTuner

_SMALL_BFGS_BLOCK_SIZE = 512  # BLOCK_SIZE of the BFGS step if N is at most this value
_BFGS_COLUMNS_PER_WARP = 128
# From this batch * M * N on, iterations are so slow that the host synchronizes after each, to remain interruptible.
_MIN_PAIRS_TO_ALWAYS_SYNC = 2**31

# Residual correction needs max_iter of at least this value, because each correction counts as an iteration.
_MIN_CORRECTED_ITERATIONS = 8
# A corrected residual contains the rounding error of two iterations, which limits both tol and tol * eps.
_MIN_CORRECTED_TOL = 1e-5
_MIN_CORRECTED_TOL_TIMES_EPS = 1e-7
# The first correction runs when residual * eps falls to this value, near the accuracy limit of approximate iterations.
_FIRST_CORRECTION_TOL_TIMES_EPS = 4e-5
# Later corrections run at this fraction of tol, which leaves a margin for the error that remains after a correction.
_CORRECTION_TOL_FRACTION = 0.8


def _can_use_correction(eps: float, tol: float, max_iter: int) -> bool:
    """Returns whether approximate iterations with residual correction can reach ``tol``."""
    min_tol = max(_MIN_CORRECTED_TOL, _MIN_CORRECTED_TOL_TIMES_EPS / eps)
    return eps >= MIN_EPS and tol >= min_tol and max_iter >= _MIN_CORRECTED_ITERATIONS


def get_equivalent_config(x: Tensor, y: Tensor, eps: float, tol: float, max_iter: int) -> LaunchConfig:
    """Returns the device's configuration, with thresholds at which every problem runs the kernels of this one."""
    config = launch_config.get_launch_config(x.device)
    pair_count = math.prod(x.shape[:-1]) * y.shape[-2]
    is_large = pair_count * get_padded_dim(x.shape[-1]) >= config.min_fp16_work
    is_approximate = is_large and (_can_use_correction(eps, tol, max_iter) or not requires_full_precision())
    return config._replace(
        min_large_tile_pairs=0 if pair_count >= config.min_large_tile_pairs else sys.maxsize,
        min_fp16_work=0 if is_approximate else sys.maxsize,
        max_cache_bytes=sys.maxsize if pair_count * torch.int16.itemsize <= config.max_cache_bytes else 0,
    )


class _Reductions:
    """Selects the row reduction, the column reduction and the optional residual correction of one solve.

    ``x`` and ``y`` are outputs of ``split_fp16_hi_lo``.
    """

    def __init__(self, x: Tensor, y: Tensor, eps: float, allow_correction: bool, config: LaunchConfig) -> None:
        batch_size, m, _, padded_d = x.shape
        n = y.shape[1]
        is_large = batch_size * m * n * padded_d >= config.min_fp16_work
        full_precision = requires_full_precision()
        use_correction = full_precision and is_large and allow_correction
        split_fp16 = full_precision and not use_correction
        cache = build_cost_cache(x, y, config) if is_large and not split_fp16 else None
        tuner = TileTuner(x, y, config)
        sm_count = config.sm_count

        self.correction: ResidualCorrection | None = None
        if use_correction:
            self.correction = ResidualCorrection(x, y, eps, tuner.select_correction_tile(), sm_count)
        self.reduce_rows: LogSumExp
        self.reduce_columns: LogSumExp
        if cache is None:
            row_tile = tuner.select_recomputed_tile(split_fp16)
            column_tile = TileTuner(y, x, config).select_recomputed_tile(split_fp16)
            self.reduce_rows = RecomputedLogSumExp(x, y, eps, split_fp16, row_tile, sm_count)
            self.reduce_columns = RecomputedLogSumExp(y, x, eps, split_fp16, column_tile, sm_count)
        else:
            self.reduce_rows = CachedLogSumExp(cache, m, n, 1, eps, tuner.select_cached_tile(axis=1), sm_count)
            self.reduce_columns = CachedLogSumExp(cache, m, n, 0, eps, tuner.select_cached_tile(axis=0), sm_count)


class _SinkhornSolver:
    """Owns the device buffers of a batch of problems, and enqueues iterations on them."""

    def __init__(self, reductions: _Reductions, log_a: Tensor, b: Tensor, partial: bool, theta: float) -> None:
        batch_size, m = log_a.shape
        n = b.shape[1]
        self.reductions = reductions
        self.log_a = log_a
        self.b = b
        self.partial = partial
        self.theta = theta
        self.phase = b.new_zeros(batch_size, dtype=torch.int32)
        self.state = b.new_zeros((batch_size, bfgs_step.STATE_SIZE.value))
        self.workspace = b.new_zeros((batch_size, bfgs_step.WORKSPACE_ROWS.value, n))
        row_buffers = _allocate_zeros(b, 5, batch_size, m)
        self.row_lse, self.log_mass, self.row_bias, self.row_correction, self.mass_error = row_buffers
        self.g, self.log_c, self.column_correction = _allocate_zeros(b, 3, batch_size, n)

    def init_cold_start(self) -> None:
        """Sets g_j = log b_j - LSE_i(z_ij), where i ranges over the rows with a_i > 0."""
        self.row_bias.masked_fill_(self.log_a == -math.inf, -math.inf)
        self._compute_column_sums()
        torch.sub(self.b.log2(), self.log_c, out=self.g)

    def init_warm_start(self, g: Tensor) -> None:
        """Copies ``g``, with non-finite entries replaced by 0, and with -inf for the columns where b_j = 0."""
        self.g.copy_(torch.where(self.b > 0, g.nan_to_num(nan=0, posinf=0, neginf=0), -math.inf))

    def enqueue_iteration(self, tol: float, first_correction_tol: float, max_iter: int, bfgs_block_size: int) -> None:
        """Enqueues the launches of one Sinkhorn iteration."""
        batch_size, n = self.b.shape
        row_block_count = self._compute_row_masses()
        self._compute_column_sums()
        correction = self.reductions.correction
        num_warps = bfgs_block_size // _BFGS_COLUMNS_PER_WARP
        launch_kernel(
            bfgs_step.bfgs_step_kernel,
            (batch_size,),
            self.log_c,
            self.b,
            self.g,
            self.workspace,
            self.mass_error,
            self.state,
            self.phase,
            n,
            row_block_count,
            tol,
            max_iter,
            first_correction_tol,
            _CORRECTION_TOL_FRACTION * tol,
            0.0 if correction is None else correction.error_bound,
            PARTIAL=self.partial,
            USE_CORRECTION=correction is not None,
            BLOCK_SIZE=bfgs_block_size,
            num_warps=num_warps,
            maxnreg=get_max_registers(num_warps),
        )

    def _compute_row_masses(self) -> int:
        """Enqueues the row reduction, the residual correction and their epilogue.

        Returns:
            The number of partial sums per problem in ``mass_error``.
        """
        batch_size, m = self.log_a.shape
        partial_lse = self.reductions.reduce_rows(
            self.g, self.row_correction, self.phase, skip_phase=PHASE_CORRECT.value
        )
        corrected_lse = partial_lse
        if self.reductions.correction is not None:
            self.reductions.correction(self.g, self.row_lse, self.log_mass, self.state, self.phase)
            corrected_lse = self.reductions.correction.partial_lse

        num_splits = partial_lse.shape[1]
        num_corrected_splits = corrected_lse.shape[1]
        blocks = get_combine_blocks(max(num_splits, num_corrected_splits))
        row_block_count = triton.cdiv(m, blocks["BLOCK_SIZE"])
        launch_kernel(
            row_masses_kernel,
            (batch_size * row_block_count,),
            partial_lse,
            num_splits,
            corrected_lse,
            num_corrected_splits,
            self.log_a,
            self.row_lse,
            self.log_mass,
            self.row_bias,
            self.row_correction,
            self.mass_error,
            self.state,
            self.phase,
            m,
            self.theta,
            PARTIAL=self.partial,
            **blocks,
        )
        return row_block_count

    def _compute_column_sums(self) -> None:
        """Enqueues the column reduction and its epilogue, which writes ``log_c``."""
        batch_size, n = self.b.shape
        partial_lse = self.reductions.reduce_columns(self.row_bias, self.g, self.phase, skip_phase=PHASE_DONE.value)
        num_splits = partial_lse.shape[1]
        blocks = get_combine_blocks(num_splits)
        correction = self.reductions.correction
        launch_kernel(
            column_sums_kernel,
            (batch_size * triton.cdiv(n, blocks["BLOCK_SIZE"]),),
            partial_lse,
            num_splits,
            self.log_c,
            self.column_correction,
            None if correction is None else correction.column_sums,
            self.state,
            self.phase,
            n,
            **blocks,
        )


def _allocate_zeros(like: Tensor, buffer_count: int, batch_size: int, length: int) -> list[Tensor]:
    """Returns ``buffer_count`` zeroed (batch_size, length) views of one allocation, each with an aligned pointer."""
    numel = batch_size * length
    aligned_numel = triton.cdiv(numel, ALIGNMENT) * ALIGNMENT
    return [row[:numel].view(batch_size, length) for row in like.new_zeros((buffer_count, aligned_numel))]


def solve_sinkhorn(
    x: Tensor,
    y: Tensor,
    a: Tensor,
    b: Tensor,
    init: Tensor | None,
    partial: bool,
    tau_or_k: float,
    eps: float,
    tol: float,
    max_iter: int,
    allow_sync: bool,
    config: LaunchConfig | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Solves a batch of entropic transport problems with the cosine cost between ``x`` and ``y``.

    Args:
        x: (..., M, d) row features.
        y: (..., N, d) column features.
        a: (..., M) row weights.
        b: (..., N) column weights that sum to 1.
        init: (..., N) potentials for a warm start, or None.
        partial: True for partial transport, and False for DSA.
        tau_or_k: k if ``partial``, and otherwise tau.
        eps: The entropic regularization.
        tol: The tolerance on the L1 residual of the column sums.
        max_iter: The maximum number of iterations.
        allow_sync: Whether the host may synchronize to stop early. If False, it enqueues all ``max_iter`` iterations.
        config: The launch configuration, by default that of the device.

    Returns:
        The log masses (..., M), the potentials (..., N), and the iteration count and residual (..., 2).
    """
    *batch_shape, m, d = x.shape
    n = y.shape[-2]
    batch_size = math.prod(batch_shape)
    config = config or launch_config.get_launch_config(x.device)
    sync_interval = 1 if batch_size * m * n >= _MIN_PAIRS_TO_ALWAYS_SYNC else config.sync_interval
    bfgs_block_size = _SMALL_BFGS_BLOCK_SIZE if n <= _SMALL_BFGS_BLOCK_SIZE else config.bfgs_block_size
    first_correction_tol = max(_FIRST_CORRECTION_TOL_TIMES_EPS / eps, _CORRECTION_TOL_FRACTION * tol)

    with device_guard(x.device):
        x_hi_lo = split_fp16_hi_lo(x.reshape(batch_size, m, d))
        y_hi_lo = split_fp16_hi_lo(y.reshape(batch_size, n, d))
        reductions = _Reductions(x_hi_lo, y_hi_lo, eps, _can_use_correction(eps, tol, max_iter), config)
        a = (a * tau_or_k if partial else a).reshape(batch_size, m)
        log_a = a.log2().contiguous()
        b = b.reshape(batch_size, n).contiguous()
        solver = _SinkhornSolver(reductions, log_a, b, partial, theta=eps / (eps + tau_or_k))
        if init is None:
            solver.init_cold_start()
        else:
            solver.init_warm_start(init.reshape(batch_size, n) * (LOG2_E / eps))

        for iteration in range(1, max_iter + 1):
            solver.enqueue_iteration(float(tol), first_correction_tol, max_iter, bfgs_block_size)
            if allow_sync and iteration % sync_interval == 0 and min(solver.phase.tolist()) == PHASE_DONE.value:
                break

    if partial:
        # The backward pass detects a saturated row by exact equality of mass and capacity, so the change of base must
        # preserve that equality.
        log_mass = torch.add(a.log(), solver.log_mass - log_a, alpha=1 / LOG2_E)
    else:
        log_mass = (solver.log_mass - solver.state[:, bfgs_step.STATE_ZETA.value, None]) / LOG2_E
    potentials = solver.g * (eps / LOG2_E)
    stats = solver.state[:, bfgs_step.STATE_ITERATIONS.value : bfgs_step.STATE_RESIDUAL.value + 1]
    return log_mass.view(*batch_shape, m), potentials.view(*batch_shape, n), stats.reshape(*batch_shape, 2)
