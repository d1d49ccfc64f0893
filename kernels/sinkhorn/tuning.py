"""Autotuning of the tilings of the Sinkhorn reductions, on a sample of the problem that is being solved."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from sdm_fast.kernels import autotune
from sdm_fast.kernels.sinkhorn.bfgs_step import PHASE_CORRECT, STATE_SIZE
from sdm_fast.kernels.sinkhorn.config import LaunchConfig, TileConfig
from sdm_fast.kernels.sinkhorn.cosines import LOG2_E
from sdm_fast.kernels.sinkhorn.cost_cache import CachedLogSumExp, build_cost_cache
from sdm_fast.kernels.sinkhorn.logsumexp import LogSumExp, RecomputedLogSumExp
from sdm_fast.kernels.sinkhorn.residual_correction import ResidualCorrection

MIN_TUNED_PAIRS = 2**26  # On a smaller problem, the launches and the BFGS step take most of the time.
_MAX_SAMPLE_LENGTH = 2**14  # rows of x and of y
_EPS = 0.1  # The time of a reduction does not depend on it.
_TOLERANCE = 1e-4  # Tilings differ only in the order of their sums.


def _combine_splits(partial_lse: Tensor) -> Tensor:
    return (partial_lse / LOG2_E).logsumexp(1)


def _create_reduction_trial(reduce: LogSumExp, x: Tensor, output_length: int, reduce_length: int) -> autotune.Trial:
    bias = torch.linspace(-1, 1, reduce_length, dtype=torch.float32, device=x.device)[None]
    shift = bias.new_zeros(1, output_length)
    phase = bias.new_zeros(1, dtype=torch.int32)

    def run_reduction() -> Callable[[], Tensor]:
        partial_lse = reduce(bias, shift, phase, skip_phase=1)
        return lambda: _combine_splits(partial_lse)

    return run_reduction


class TileTuner:
    """Selects the tiling of each reduction over the cosines of ``x`` and ``y``, two outputs of ``split_fp16_hi_lo``."""

    def __init__(self, x: Tensor, y: Tensor, config: LaunchConfig) -> None:
        batch_size, m, _, self.padded_d = x.shape
        self.pair_count = batch_size * m * y.shape[1]
        self.config = config
        self.is_tuned = m * y.shape[1] >= MIN_TUNED_PAIRS
        self.x = x[:1, :_MAX_SAMPLE_LENGTH]
        self.y = y[:1, :_MAX_SAMPLE_LENGTH]
        self.m = self.x.shape[1]
        self.n = self.y.shape[1]

    def _select_tile(
        self, name: str, tiles: list[TileConfig], create_trial: Callable[[TileConfig], autotune.Trial]
    ) -> TileConfig:
        if not self.is_tuned:
            return tiles[0]
        key = name, triton.next_power_of_2(self.m), triton.next_power_of_2(self.n), self.padded_d
        return autotune.select_fastest(key, tiles, create_trial, self.x.device, _TOLERANCE)

    def select_recomputed_tile(self, split_fp16: bool) -> TileConfig:
        """Returns the tiling of a ``RecomputedLogSumExp``."""

        def create_trial(tile: TileConfig) -> autotune.Trial:
            reduce = RecomputedLogSumExp(self.x, self.y, _EPS, split_fp16, tile, self.config.sm_count)
            return _create_reduction_trial(reduce, self.x, self.m, self.n)

        default_tile = self.config.select_matmul_tile(self.pair_count, self.padded_d, split_fp16)
        name = "the split-fp16 reduction" if split_fp16 else "the fp16 reduction"
        return self._select_tile(name, self.config.list_matmul_tiles(default_tile), create_trial)

    def select_cached_tile(self, axis: int) -> TileConfig:
        """Returns the tiling of a ``CachedLogSumExp``."""

        def create_trial(tile: TileConfig) -> autotune.Trial:
            cache = build_cost_cache(self.x, self.y, self.config)
            if cache is None:
                raise torch.OutOfMemoryError
            reduce = CachedLogSumExp(cache, self.m, self.n, axis, _EPS, tile, self.config.sm_count)
            return _create_reduction_trial(reduce, self.x, *((self.m, self.n) if axis == 1 else (self.n, self.m)))

        return self._select_tile(
            f"the cached reduction along axis {axis}", self.config.list_cached_tiles(), create_trial
        )

    def select_correction_tile(self) -> TileConfig:
        """Returns the tiling of a ``ResidualCorrection``."""

        def create_trial(tile: TileConfig) -> autotune.Trial:
            correction = ResidualCorrection(self.x, self.y, _EPS, tile, self.config.sm_count)
            g, row_lse, state = (correction.partial_lse.new_zeros(1, n) for n in (self.n, self.m, STATE_SIZE.value))
            phase = g.new_full((1,), PHASE_CORRECT.value, dtype=torch.int32)

            def run_correction() -> Callable[[], Tensor]:
                correction(g, row_lse, row_lse, state, phase)
                return lambda: torch.cat([_combine_splits(correction.partial_lse), correction.column_sums.log()], 1)

            return run_correction

        default_tile = self.config.select_matmul_tile(self.pair_count, self.padded_d, split_fp16=True).halve_occupancy()
        tiles = self.config.list_matmul_tiles(default_tile)
        return self._select_tile("the residual correction", tiles, create_trial)
