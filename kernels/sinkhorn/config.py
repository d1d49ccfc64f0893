"""Launch configuration of the Sinkhorn kernels for each GPU.

The defaults are derived from counts of bytes, registers and shared memory. On a large problem, tuning.py times the
forward tilings against alternatives. ``python -m bench.launch_settings`` does so for the other values.
"""

import functools
from typing import NamedTuple

import torch
import triton

from sdm_fast.kernels import launch

MAX_SPLITS = 1024  # The partial results of all splits must fit in one program's registers.

_MIN_TENSOR_CORE_CAPABILITY = (8, 0)  # On older GPUs, tl.dot does not use tensor cores.
_HOPPER_MAJOR = 9  # Hopper's tensor cores read their operands from shared memory, which frees registers.
_CACHE_MEMORY_FRACTION = 0.25  # of device memory
# Cost of a program's prologue and epilogue, in units of one tile.
_PROGRAM_OVERHEAD_TILES = 2


class TileConfig(NamedTuple):
    """Tiling of one kernel. Each program owns ``block_m`` rows and loops over tiles of ``block_n`` columns."""

    block_m: int
    block_n: int
    block_k: int  # features per MMA step; rows with at most this many features are loaded only once
    num_warps: int
    num_stages: int  # software pipeline depth; each stage uses shared memory
    programs_per_sm: int

    def halve_occupancy(self) -> "TileConfig":
        """Returns this tiling with half the programs per SM (at least 1), for a kernel that needs more registers."""
        return self._replace(programs_per_sm=max(1, self.programs_per_sm // 2))


# The alternatives that are timed against a default tiling. Each takes the block_k of that default.
_MMA_ALTERNATIVES = (
    TileConfig(block_m=128, block_n=64, block_k=0, num_warps=4, num_stages=3, programs_per_sm=2),
    TileConfig(block_m=128, block_n=128, block_k=0, num_warps=8, num_stages=3, programs_per_sm=1),
    TileConfig(block_m=64, block_n=64, block_k=0, num_warps=4, num_stages=2, programs_per_sm=3),
    TileConfig(block_m=256, block_n=64, block_k=0, num_warps=8, num_stages=3, programs_per_sm=1),
)
_FMA_ALTERNATIVES = (
    TileConfig(block_m=128, block_n=64, block_k=0, num_warps=8, num_stages=1, programs_per_sm=1),
    TileConfig(block_m=64, block_n=32, block_k=0, num_warps=4, num_stages=1, programs_per_sm=2),
)
_CACHED_ALTERNATIVES = (
    TileConfig(block_m=64, block_n=64, block_k=0, num_warps=2, num_stages=3, programs_per_sm=8),
    TileConfig(block_m=128, block_n=64, block_k=0, num_warps=4, num_stages=1, programs_per_sm=4),
    TileConfig(block_m=32, block_n=64, block_k=0, num_warps=1, num_stages=3, programs_per_sm=16),
)


class LaunchConfig(NamedTuple):
    """Tilings and thresholds for one GPU. None of them changes the meaning of the solver's residual."""

    sm_count: int
    matmul_alternatives: tuple[TileConfig, ...]  # for autotuning
    small_tile: TileConfig  # for problems with too few large tiles to occupy all SMs
    narrow_fp16_tile: TileConfig  # one MMA, for padded_d <= block_k
    narrow_split_fp16_tile: TileConfig  # three MMAs, for padded_d <= block_k
    wide_tile: TileConfig  # for any padded_d
    cached_tile: TileConfig  # for reading the cached cost matrix
    gradient_tile: TileConfig
    gradient_block_d: int  # gradient features per program; each program recomputes its tiles of the plan
    bfgs_block_size: int  # columns per loop iteration of the BFGS step, for large N
    min_large_tile_pairs: int  # minimum batch * M * N for large tiles
    min_fp16_work: int  # minimum batch * M * N * d at which fp16 iterations amortize their extra launches
    min_cached_feature_dim: int  # minimum d at which loading a cosine is faster than recomputing it
    max_cache_bytes: int
    sync_interval: int  # Sinkhorn iterations between host synchronizations that test convergence

    def select_matmul_tile(self, pair_count: int, padded_d: int, split_fp16: bool) -> TileConfig:
        """Returns the tiling of a kernel that computes ``pair_count`` cosines between rows of length ``padded_d``."""
        narrow_tile = self.narrow_split_fp16_tile if split_fp16 else self.narrow_fp16_tile
        tile = narrow_tile if padded_d <= narrow_tile.block_k else self.wide_tile
        if pair_count < self.min_large_tile_pairs:
            tile = self.small_tile._replace(block_k=tile.block_k)
        return tile._replace(block_k=min(tile.block_k, padded_d))

    def list_matmul_tiles(self, default_tile: TileConfig) -> list[TileConfig]:
        """Returns the candidates for autotuning, starting with ``default_tile``."""
        alternatives = [tile._replace(block_k=default_tile.block_k) for tile in self.matmul_alternatives]
        return list(dict.fromkeys([default_tile, *alternatives]))

    def list_cached_tiles(self) -> list[TileConfig]:
        """Returns the candidates for reading the cached cost matrix, starting with the default."""
        return list(dict.fromkeys([self.cached_tile, *_CACHED_ALTERNATIVES]))


@functools.cache
def _build_launch_config(properties: launch.DeviceProperties) -> LaunchConfig:
    small_tile = TileConfig(block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=2, programs_per_sm=2)
    config = LaunchConfig(
        sm_count=properties.sm_count,
        matmul_alternatives=_MMA_ALTERNATIVES,
        small_tile=small_tile,
        # With two programs per SM, the exponentials of one overlap the MMAs of the other.
        narrow_fp16_tile=TileConfig(
            block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=2, programs_per_sm=2
        ),
        narrow_split_fp16_tile=TileConfig(
            block_m=128, block_n=64, block_k=128, num_warps=8, num_stages=3, programs_per_sm=1
        ),
        wide_tile=TileConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3, programs_per_sm=2),
        # A single warp reduces along either axis of its tile without a barrier.
        cached_tile=TileConfig(block_m=32, block_n=64, block_k=0, num_warps=1, num_stages=1, programs_per_sm=16),
        gradient_tile=TileConfig(block_m=128, block_n=64, block_k=64, num_warps=8, num_stages=2, programs_per_sm=1),
        gradient_block_d=128,
        bfgs_block_size=2048,
        min_large_tile_pairs=2**22,
        min_fp16_work=2**33,
        min_cached_feature_dim=192,
        max_cache_bytes=int(_CACHE_MEMORY_FRACTION * properties.memory_bytes),
        sync_interval=4,
    )
    if properties.capability < _MIN_TENSOR_CORE_CAPABILITY:
        # An FMA matmul keeps all block_k operands in registers, and is slow enough that caching always wins.
        fma_tile = TileConfig(block_m=64, block_n=64, block_k=16, num_warps=8, num_stages=1, programs_per_sm=1)
        return config._replace(
            matmul_alternatives=_FMA_ALTERNATIVES,
            small_tile=fma_tile,
            narrow_fp16_tile=fma_tile,
            narrow_split_fp16_tile=fma_tile,
            wide_tile=fma_tile,
            gradient_tile=fma_tile._replace(block_n=16),
            gradient_block_d=64,
            min_fp16_work=2**27,
            min_cached_feature_dim=0,
        )
    if properties.capability[0] != _HOPPER_MAJOR:
        config = config._replace(
            narrow_fp16_tile=config.narrow_fp16_tile.halve_occupancy(),
            wide_tile=config.wide_tile.halve_occupancy(),
            gradient_block_d=64,
        )
    if properties.max_shared_bytes < launch.A100_SHARED_BYTES:
        config = config._replace(narrow_split_fp16_tile=small_tile._replace(block_n=32, block_k=128, programs_per_sm=1))
    return config


def get_launch_config(device: torch.device) -> LaunchConfig:
    """Returns the launch configuration for a GPU, or for Triton's interpreter if ``device`` is the CPU."""
    return _build_launch_config(launch.get_device_properties(device))


class SplitK(NamedTuple):
    """Split-K partition of the reduced axis, which gives the GPU enough programs even if there are few rows."""

    num_splits: int
    split_size: int  # columns per split


@functools.lru_cache(maxsize=256)
def select_split_k(row_tile_count: int, n: int, tile: TileConfig, sm_count: int) -> SplitK:
    """Returns the partition of ``n`` columns with the lowest estimated run time.

    The estimate models wave quantization: programs run in waves, and a nearly empty last wave leaves most SMs idle.
    """
    column_tile_count = triton.cdiv(n, tile.block_n)
    programs_per_wave = sm_count * tile.programs_per_sm

    def estimate_time(num_splits: int) -> int:
        wave_count = triton.cdiv(row_tile_count * num_splits, programs_per_wave)
        return wave_count * (triton.cdiv(column_tile_count, num_splits) + _PROGRAM_OVERHEAD_TILES)

    num_splits = min(range(1, min(column_tile_count, MAX_SPLITS) + 1), key=estimate_time)
    return SplitK(num_splits, triton.cdiv(column_tile_count, num_splits) * tile.block_n)
