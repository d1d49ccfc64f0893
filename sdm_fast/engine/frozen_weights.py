"""Sharing of frozen parameters between the copies of a model, so that memory and checkpoints hold them once."""

import copy

from torch import nn


def copy_trainable_state[ModuleType: nn.Module](module: ModuleType) -> ModuleType:
    """Return a deep copy of ``module``, except that its frozen parameters share their storage with the originals."""
    # The copy gets its own Parameter objects, because `HalfPrecisionWeights` replaces the data of the originals.
    frozen_by_id = {
        id(parameter): nn.Parameter(parameter.data, requires_grad=False)
        for parameter in module.parameters()
        if not parameter.requires_grad
    }
    return copy.deepcopy(module, frozen_by_id)


def list_frozen_parameters(module: nn.Module) -> list[str]:
    """Return the state dict keys of the parameters that ``copy_trainable_state`` shares."""
    parameters = module.named_parameters(remove_duplicate=False)
    return [name for name, parameter in parameters if not parameter.requires_grad]
