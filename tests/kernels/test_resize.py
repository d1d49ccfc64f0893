"""The resize kernel gives exactly the pixels of the CPU."""

import numpy as np
import pytest
import torch

from sdm_fast.data.decoding.preprocess import crop_center_square, resize_to_square
from sdm_fast.data.packed_frames import pack_frames
from tests.ops.support import TRITON

pytest.importorskip("triton")


@pytest.mark.parametrize("backend", [TRITON])
def test_resize_frames_matches_cpu_for_mixed_shapes(backend):
    from sdm_fast.kernels.resize import resize_frames

    size = 14
    generator = np.random.default_rng(0)
    shapes = [(15, 20), (1, 1), (14, 14), (5, 61), (14, 3), (27, 15)]
    frames = [generator.choice(np.uint8([0, 255, 77]), (*shape, 3)) for shape in shapes]
    frames.append(crop_center_square(frames[0]))
    block = torch.from_numpy(pack_frames(frames, size)).to(backend.device)
    expected = np.stack([resize_to_square(frame, size) for frame in frames])
    np.testing.assert_array_equal(resize_frames(block, len(frames), size).cpu(), expected)
