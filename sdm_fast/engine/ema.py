"""The exponential moving average (EMA) of a model's weights and batch statistics.

During training, batch norm stores only the last batch's statistics, and the EMA averages them like the weights. At a
decay of 0.999 this equals the papers' batch norm momentum of 0.001, and in a short run both averages warm up together.
"""

import torch
from torch import Tensor, nn

from sdm_fast.engine.flat_buffers import flatten_tensors
from sdm_fast.engine.frozen_weights import copy_trainable_state
from sdm_fast.engine.optimizer import ParameterGroup
from sdm_fast.methods import Method

_WARM_UP_OFFSET = 9  # After t steps, the latest weights have a weight of at least 9 / (t + 9).


def find_batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def _find_statistics(model: Method) -> list[Tensor]:
    """Return the buffers that each step overwrites and the EMA averages."""
    moments = []
    for norm in find_batch_norms(model):
        if norm.training and norm.running_mean is not None and norm.running_var is not None:
            moments += [norm.running_mean, norm.running_var]
    return moments + model.get_ema_buffers()


class ModelEma:
    """Maintains a copy of a model whose trainable weights and statistics are moving averages of the original's.

    Args:
        source: the model, in the mode that it trains in. Its batch norm layers are set to a momentum of 1.
        groups: the optimizer's parameter groups of ``source``. The copy gets flat buffers of the same layout.
        decay: the weight of the previous average, after the warm-up.

    Attributes:
        model: the copy, in evaluation mode. It shares the frozen parameters of ``source``.
        source_statistics: the buffers of ``source`` that are averaged.
        flat_weights: for each group, the flat buffer that the copy's parameters are views of.
        flat_statistics: the flat buffer that the copy's averaged buffers are views of.
    """

    def __init__(self, source: Method, groups: list[ParameterGroup], decay: float) -> None:
        for norm in find_batch_norms(source):
            norm.momentum = 1.0
            norm.num_batches_tracked = None
        self.decay = decay
        self.source_weights = [group.flat_weights for group in groups]
        self.source_statistics = _find_statistics(source)

        self.model = copy_trainable_state(source).requires_grad_(False)
        device = self.source_weights[0].device
        self.flat_weights = [
            flatten_tensors([self.model.get_parameter(name) for name in group.parameters], device) for group in groups
        ]
        self.flat_statistics = flatten_tensors(_find_statistics(self.model), device)
        self.model.eval()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the averaged model's tensors, by reference."""
        return self.model.state_dict()

    def is_finite(self) -> bool:
        """Return whether all averages are finite. This synchronizes with the device."""
        return all(torch.isfinite(buffer).all() for buffer in (*self.flat_weights, self.flat_statistics))

    def update_averages(self, flat_statistics: Tensor, step_count: Tensor) -> None:
        """Move the averages toward the source's current weights and statistics.

        Args:
            flat_statistics: the values of ``source_statistics``, in the layout of ``self.flat_statistics``.
            step_count: () the number of completed steps, including this one.
        """
        weight = (_WARM_UP_OFFSET / (step_count + _WARM_UP_OFFSET)).clamp(min=1 - self.decay)
        for average, source in zip(self.flat_weights, self.source_weights):
            average.lerp_(source, weight)
        self.flat_statistics.lerp_(flat_statistics, weight)
