"""What the CPU's training kernels require of (B, C, H, W) feature maps."""

import torch
from torch import Tensor

from sdm_fast.ops import native, registration

CHANNEL_MULTIPLE = 16  # the floats in the widest vector
CPU = torch.device("cpu")


def is_supported(maps: Tensor) -> bool:
    """Return whether the kernels can run on ``maps``, and are known to be faster than torch's on this CPU."""
    if maps.device.type != "cpu" or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if maps.dtype != torch.float32 or maps.ndim != 4 or maps.numel() == 0 or maps.shape[1] % CHANNEL_MULTIPLE:
        return False
    if type(maps) is not Tensor or registration.is_transformed((maps,)) or registration.is_traced():
        return False
    return native.IS_BUILT and "avx2" in native.module.get_instruction_sets()


def to_channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def allocate_maps(batch_size: int, channels: int, height: int, width: int) -> Tensor:
    shape = (batch_size, channels, height, width)
    return torch.empty(shape, dtype=torch.float32, device=CPU, memory_format=torch.channels_last)


def get_maps_ptr(maps: Tensor | None) -> int:
    """Return the data pointer of channels-last float32 feature maps, or null for None."""
    return native.get_data_ptr(None if maps is None else maps.permute(0, 2, 3, 1), CPU, torch.float32)
