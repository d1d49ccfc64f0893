"""Choose between the fused batch norm and torch's own, by timing both on the network's feature maps."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sdm_fast.models import Backbone
from sdm_fast.models.networks import LEAKY_SLOPE, BatchNormActivation
from sdm_fast.ops import batch_norm, kernel_check
from sdm_fast.ops.backends import BackendRequest

_PERIOD = 10007  # of the values of a timed feature map


@torch.no_grad()
def _list_feature_shapes(
    backbone: Backbone, layers: Sequence[BatchNormActivation], image_size: int
) -> list[torch.Size]:
    """Return the distinct (C, H, W) of the inputs of ``layers``. Their running statistics do not change."""
    shapes: list[torch.Size] = []
    hooks = [
        layer[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[1:])) for layer in layers
    ]
    modes = {module: module.training for module in backbone.modules()}
    backbone.eval()(torch.zeros(1, len(backbone.mean), image_size, image_size, device=backbone.device))
    for module, is_training in modes.items():
        module.training = is_training
    for hook in hooks:
        hook.remove()
    return list(dict.fromkeys(shapes))


def _create_trial(
    backend: BackendRequest, shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype, compile: bool
) -> Callable[[], Callable[[], Tensor]]:
    """Return the forward and backward pass of a layer with a residual and of one without, for each of ``shapes``."""
    frequencies = itertools.count(1)

    def generate_map(shape: tuple[int, ...]) -> Tensor:
        """Return values that are the same in each trial, without a random number generator."""
        values = (torch.arange(math.prod(shape), device=device) % _PERIOD * next(frequencies)).sin()
        return values.view(shape).to(dtype).contiguous(memory_format=torch.channels_last)

    def generate_maps() -> list[Tensor]:
        return [generate_map(shape) for shape in shapes]

    branches, shortcuts, inner_maps = ([maps.requires_grad_() for maps in generate_maps()] for _ in range(3))
    grad_outputs = [gradient for gradients in zip(*(generate_maps() for _ in range(3))) for gradient in gradients]
    norms = [[nn.BatchNorm2d(shape[1], device=device) for _ in range(2)] for shape in shapes]

    def run_layers() -> list[Tensor]:
        outputs: list[Tensor] = []
        for branch, shortcut, inner_map, (first_norm, second_norm) in zip(branches, shortcuts, inner_maps, norms):
            outputs += batch_norm.add_norm_activate(branch, shortcut, first_norm, LEAKY_SLOPE, backend)
            outputs.append(batch_norm.add_norm_activate(inner_map, None, second_norm, LEAKY_SLOPE, backend)[0])
        return outputs

    # Inductor fuses torch's layers too. It would only call the fused op.
    forward = torch.compile(run_layers, dynamic=False) if compile and backend == "reference" else run_layers

    def run_trial() -> Callable[[], Tensor]:
        parameters = [parameter for pair in norms for norm in pair for parameter in norm.parameters()]
        gradients = torch.autograd.grad(forward(), [*branches, *inner_maps, *parameters], grad_outputs)
        return lambda: gradients[0][0]

    return run_trial


def select_batch_norm_backend(
    backbone: Backbone, batch_size: int, image_size: int, dtype: torch.dtype, compile: bool
) -> None:
    """Switch the layers of ``backbone`` to torch's batch norm if that is faster on this GPU than the fused kernels.

    Args:
        backbone: Its ``BatchNormActivation`` layers have the backend ``auto``.
        batch_size: The number of images in a step on this GPU.
        image_size: Their side length.
        dtype: The dtype of the feature maps.
        compile: Whether the step is compiled.
    """
    device = backbone.device
    layers = [layer for layer in backbone.modules() if isinstance(layer, BatchNormActivation) and layer[0].training]
    if device.type != "cuda" or not layers:
        return
    channel_counts = {len(layer[0].state_dict()["weight"]) for layer in layers}
    if any(batch_norm.select_backend("auto", device, dtype, count) == "reference" for count in channel_counts):
        return
    from sdm_fast.kernels import autotune  # lazy, because Triton is optional

    if not autotune.is_enabled(device):
        return
    shapes = tuple((batch_size, *shape) for shape in _list_feature_shapes(backbone, layers, image_size))
    candidates: list[BackendRequest] = ["auto", "reference"]
    backend = autotune.select_fastest(
        ("batch norm", shapes, dtype, compile),
        candidates,
        lambda candidate: _create_trial(candidate, shapes, device, dtype, compile),
        device,
        kernel_check.get_tolerance(device, dtype),
    )
    for layer in layers:
        layer.backend = backend
