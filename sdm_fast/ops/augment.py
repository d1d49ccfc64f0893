"""Batched weak and strong augmentation of uint8 images, as in FixMatch.

``sample_augment_params`` maps random bits to one row of integer parameters per view: flip, shift, two RandAugment ops
and a cutout box. ``apply_augment_params`` runs the kernel on those parameters. ``augment`` does both.

References:
    Sohn et al., "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence", NeurIPS 2020.
    Cubuk et al., "RandAugment: Practical Automated Data Augmentation with a Reduced Search Space", NeurIPS 2020.
    DeVries and Taylor, "Improved Regularization of Convolutional Neural Networks with Cutout", 2017.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sdm_fast.ops import backends, buffer_pool, checks, kernel_check, native, registration, rng
from sdm_fast.ops.backends import Backend, BackendRequest
from sdm_fast.reference import augment as reference

# Random values consumed per view: flip, x shift, y shift, two op indices, two apply flags, two levels, and the x and y
# of the cutout's center.
_RANDOM_VALUE_COUNTS = (1, 1, 1, 2, 2, 2, 1, 1)
RANDOM_VALUES_PER_VIEW = sum(_RANDOM_VALUE_COUNTS)
MAX_SIDE = 16384  # keeps offsets within one image in the int32 range
_MAX_LEVEL = 9
_MAX_CHANNELS = 3
_CHECK_NAME = "augmentation"
_PIXEL_TOLERANCE = 1  # of the check, in gray levels


def _sample_shift(random_bits: Tensor, max_shift: int) -> Tensor:
    """Maps random bits to integers in [-max_shift, max_shift]."""
    return rng.randint(random_bits, 2 * max_shift + 1) - max_shift


def _sample_signed_levels(random_bits: Tensor) -> Tensor:
    """Maps random bits to nonzero integers in [-9, 9]."""
    levels = rng.randint(random_bits, 2 * _MAX_LEVEL) - _MAX_LEVEL
    return torch.where(levels < 0, levels, levels + 1)


def _sample_cutout(random_bits: Tensor, strong: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Returns the start and the length of the cutout along one axis. The length is 0 for a weak view."""
    center = rng.randint(random_bits, side)
    start = (center - side // 4).clamp(min=0)
    length = torch.where(strong, side // 2, 0)
    return start, length


def sample_augment_params(random_bits: Tensor, strong: Tensor, height: int, width: int, flip: bool = True) -> Tensor:
    """Maps random bits to the augmentation parameters of each view.

    A weak view is flipped horizontally with probability 1/2, then shifted by up to 1/8 of the side with reflection
    padding. A strong view adds two ops, sampled with replacement and each applied with probability 1/2 at a level from
    1 to 9, and then a gray cutout of half the side.

    Args:
        random_bits: (B, RANDOM_VALUES_PER_VIEW) output of ``sdm_fast.ops.rng.generate_random_bits``.
        strong: (B) bool mask, false for weak views.
        height: the image height in pixels.
        width: the image width in pixels.
        flip: whether to enable horizontal flips.

    Returns:
        (B, 11) int32 parameters, with the columns of ``sdm_fast.reference.augment.PARAM_NAMES``.

    Example:
        >>> random_bits = rng.generate_random_bits(0, torch.tensor(0), "views", 8, RANDOM_VALUES_PER_VIEW)
        >>> sample_augment_params(random_bits, torch.ones(8, dtype=torch.bool), 32, 32).shape
        torch.Size([8, 11])
    """
    flip_bits, x_bits, y_bits, op_bits, apply_bits, level_bits, cut_x_bits, cut_y_bits = random_bits.split_with_sizes(
        _RANDOM_VALUE_COUNTS, dim=1
    )
    strong = strong[:, None]

    flipped = rng.randint(flip_bits, 2 if flip else 1)
    shift_x = _sample_shift(x_bits, width // 8)
    shift_y = _sample_shift(y_bits, height // 8)

    is_applied = strong & (apply_bits >= 2 ** (rng.BITS - 1))
    ops = torch.where(is_applied, rng.randint(op_bits, len(reference.OPS)), reference.OPS.index("Identity"))
    op1, op2 = ops.chunk(2, dim=1)
    level1, level2 = _sample_signed_levels(level_bits).chunk(2, dim=1)

    cut_x, cut_w = _sample_cutout(cut_x_bits, strong, width)
    cut_y, cut_h = _sample_cutout(cut_y_bits, strong, height)
    return torch.cat([flipped, shift_x, shift_y, op1, level1, op2, level2, cut_x, cut_y, cut_w, cut_h], 1).int()


def normalize_images(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Converts images to network inputs: (pixel / 255 - mean) / std.

    Args:
        images: (B, H, W, C) uint8.
        mean: the mean of each channel.
        std: the standard deviation of each channel.

    Returns:
        (B, C, H, W) float32, in the channels-last memory format.

    Example:
        >>> images = torch.zeros(8, 32, 32, 3, dtype=torch.uint8)
        >>> normalize_images(images, mean=[0.5] * 3, std=[0.25] * 3).shape
        torch.Size([8, 3, 32, 32])
    """
    channels = [(images[..., c] / 255 - mean[c]) / std[c] for c in range(images.shape[-1])]
    return torch.stack(channels, -1).permute(0, 3, 1, 2)


def _measure_kernel_error(backend: Backend, device: torch.device) -> float:
    # Each image gets one op, because a second op could amplify a difference of one gray level.
    # The columns are: flip, shift in x and y, two (op, level) pairs, and the cutout's x, y, width and height.
    rows = [[op % 2, 2, -1, op, -7, 0, 0, 3, 5, 8, 8] for op in range(len(reference.OPS))]
    params = torch.tensor(rows, dtype=torch.int32, device="cpu")
    images = (20 + 210 * kernel_check.generate_inputs(len(rows), 32, 32, 3).sigmoid()).to(torch.uint8)
    views = apply_augment_params(images.to(device), params.to(device), backend=backend)
    return float((views.cpu().int() - reference.augment(images, params).int()).abs().max())


def verify_kernels(backend: Backend, device: torch.device) -> bool:
    """Returns whether the kernel of ``backend`` agrees with the reference on ``device``. It is checked once."""
    measure_error = functools.partial(_measure_kernel_error, backend, device)
    return kernel_check.verify_kernel(_CHECK_NAME, device, measure_error, tolerance=_PIXEL_TOLERANCE)


def select_backend(backend: BackendRequest, device: torch.device) -> Backend:
    """Returns the backend that augments images on ``device``.

    Raises:
        ValueError: if ``backend`` is unknown or cannot run on ``device``.

    Example:
        >>> select_backend("auto", torch.device("cpu"))
        'cpu'
    """
    selected_backend = backends.resolve_backend(backend, ("cpu", "cuda"), device, torch.uint8)
    if backend == "auto" and selected_backend == "cuda":
        verify_kernels(selected_backend, device)
    return "reference" if backend == "auto" and kernel_check.is_rejected(_CHECK_NAME, device) else selected_backend


def _get_output_spec(images: Tensor, index: Tensor, mean: list[float]) -> tuple[tuple[int, ...], torch.dtype]:
    return (index.shape[0], *images.shape[1:]), torch.float32 if mean else torch.uint8


def _fake_forward(images: Tensor, index: Tensor, params: Tensor, mean: list[float], *_: object) -> Tensor:
    shape, dtype = _get_output_spec(images, index, mean)
    return images.new_empty(shape, dtype=dtype)


def _run_reference(images: Tensor, index: Tensor, params: Tensor, mean: list[float], std: list[float]) -> Tensor:
    views = reference.augment(images[index], params)
    if not mean:
        return views
    return normalize_images(views, mean, std).permute(0, 2, 3, 1)


def _run_native(images: Tensor, index: Tensor, params: Tensor, mean: list[float], std: list[float]) -> Tensor:
    """Runs the ``cpu`` or ``cuda`` backend, which share one entry point in the extension module."""
    shape, dtype = _get_output_spec(images, index, mean)
    views = buffer_pool.allocate_tensor(shape, dtype) if images.is_cpu else images.new_empty(shape, dtype=dtype)
    batch_size, height, width, channels = views.shape
    if batch_size == 0:
        return views
    device = images.device
    images = images.contiguous()
    index = index.contiguous()
    params = params.contiguous()
    # The CUDA kernel needs scratch space for two intermediate copies of each view.
    scratch = None if images.is_cpu else images.new_empty((2, *views.shape))

    # The kernel writes either uint8 pixels, or pixel * scale + offset as float32.
    byte_views = None if mean else views
    float_views = views if mean else None
    channel_padding = [0.0] * (_MAX_CHANNELS - len(mean))
    scale = [1 / (255 * deviation) for deviation in std]
    offset = [-channel_mean / deviation for channel_mean, deviation in zip(mean, std)]
    native.module.augment_images(
        native.get_data_ptr(images, device, torch.uint8),
        native.get_data_ptr(index, device, torch.int64),
        native.get_data_ptr(params, device, torch.int32),
        native.get_data_ptr(byte_views, device, torch.uint8),
        native.get_data_ptr(float_views, device, torch.float32),
        native.get_data_ptr(scratch, device, torch.uint8),
        len(images),
        batch_size,
        height,
        width,
        channels,
        scale + channel_padding,
        offset + channel_padding,
        *native.get_launch_target(device),
    )
    return views


def _forward(
    images: Tensor, index: Tensor, params: Tensor, mean: list[float], std: list[float], backend: BackendRequest
) -> Tensor:
    """Returns the views as (B, H, W, C), in uint8 or, if ``mean`` is not empty, in float32."""
    if select_backend(backend, images.device) == "reference":
        return _run_reference(images, index, params, mean, std)
    return _run_native(images, index, params, mean, std)


_op = registration.register_op(
    "augment(Tensor images, Tensor index, Tensor params, float[] mean, float[] std, str backend) -> Tensor",
    _forward,
    fake=_fake_forward,
)


def _check_images(images: Tensor) -> None:
    if not isinstance(images, Tensor) or images.dtype != torch.uint8:
        raise TypeError("images must be a uint8 tensor")
    if images.ndim == 4:
        _, height, width, channels = images.shape
        if channels in (1, 3) and 1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE:
            return
    raise ValueError(f"images must be (B, H, W, 1 or 3) with sides from 1 to {MAX_SIDE}, not {tuple(images.shape)}")


def apply_augment_params(
    images: Tensor,
    params: Tensor,
    *,
    index: Tensor | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    backend: BackendRequest = "auto",
) -> Tensor:
    """Generates one view for each row of ``params``.

    Args:
        images: (S, H, W, C) uint8, with 1 or 3 channels.
        params: (B, 11) int32, with the columns of ``sdm_fast.reference.augment.PARAM_NAMES``.
        index: (B) int64 index of each view's source image. The default is ``arange(S)``.
        mean: the mean of each channel, to normalize the views.
        std: the standard deviation of each channel, required with ``mean``.
        backend: ``auto``, ``cpu``, ``cuda`` or ``reference``.

    Returns:
        (B, H, W, C) uint8 views or, with ``mean`` and ``std``, (B, C, H, W) float32 as from ``normalize_images``.

    Example:
        >>> images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
        >>> identity_params = torch.zeros(1, 11, dtype=torch.int32)
        >>> views = apply_augment_params(images, identity_params, index=torch.tensor([5]))
        >>> torch.equal(views[0], images[5])
        True
    """
    _check_images(images)
    if index is None:
        index = torch.arange(images.shape[0], device=images.device)
    if index.dtype != torch.int64 or index.ndim != 1:
        raise ValueError(f"index must be a 1-D int64 tensor, not {index.dtype} of shape {tuple(index.shape)}")
    params_shape = (index.shape[0], len(reference.PARAM_NAMES))
    if params.dtype != torch.int32 or params.shape != params_shape:
        raise ValueError(f"params must be int32 of shape {params_shape}, not {params.dtype} {tuple(params.shape)}")
    if len(mean) != len(std) or len(mean) not in (0, images.shape[3]):
        raise ValueError("mean and std must each have one value per channel")
    checks.check_same_device("params", params, "images", images)
    checks.check_same_device("index", index, "images", images)

    views = _op(images, index, params, list(mean), list(std), backend)
    return views.permute(0, 3, 1, 2) if mean else views


def augment(
    images: Tensor,
    *,
    strong: bool,
    seed: int = 0,
    step: Tensor | int = 0,
    flip: bool = True,
    index: Tensor | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    backend: BackendRequest = "auto",
) -> Tensor:
    """Generates FixMatch's weak or strong view of each image, with independent random parameters.

    The parameters depend only on ``seed``, ``step`` and the image's index in the batch. ``sample_augment_params``
    defines the two kinds of view, and ``apply_augment_params`` documents ``index``, ``mean``, ``std`` and ``backend``.

    Args:
        images: (B, H, W, C) uint8, with 1 or 3 channels.
        strong: true for strong views, false for weak views.
        seed: the random seed.
        step: the training step. During CUDA graph capture, pass a 0-d tensor on the device.
        flip: whether to enable horizontal flips.

    Returns:
        (B, H, W, C) uint8 views or, with ``mean`` and ``std``, (B, C, H, W) float32 network inputs.

    Example:
        >>> images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
        >>> augment(images, strong=True, step=5).shape
        torch.Size([8, 32, 32, 3])
    """
    _check_images(images)
    image_count, height, width, _ = images.shape
    if not isinstance(step, Tensor):
        step = torch.full((), step, device=images.device)
    random_bits = rng.generate_random_bits(
        seed, step, "strong" if strong else "weak", image_count, RANDOM_VALUES_PER_VIEW
    )
    is_strong = torch.full((image_count,), strong, device=images.device)
    params = sample_augment_params(random_bits, is_strong, height, width, flip)
    return apply_augment_params(images, params, index=index, mean=mean, std=std, backend=backend)
