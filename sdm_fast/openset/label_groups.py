"""Groups of samples that were labeled with one answer. A group is one observation, and may contain wrong members."""

import numpy as np
import torch
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.reference.transport import l2_normalize

NO_GROUP = -1


def check_group_ids(group_ids: np.ndarray | None, sample_count: int) -> np.ndarray:
    """Return ``group_ids`` as a (sample_count) array. None means that every sample was labeled individually."""
    if group_ids is None:
        return np.full(sample_count, NO_GROUP)
    if group_ids.shape != (sample_count,) or (sample_count and group_ids.dtype.kind not in "iu"):
        raise InputError(f"group_ids must be {sample_count} integers, got {group_ids.dtype} of shape {group_ids.shape}")
    return group_ids


def find_group_medoids(features: Tensor, labels: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the (N) mask of the samples that are in no group, or are the nearest to their group's mean.

    Members of one group with different ``labels`` count as different groups.
    """
    is_medoid = group_ids == NO_GROUP
    members = np.flatnonzero(~is_medoid)
    if len(members) == 0:
        return is_medoid
    _, groups = np.unique(np.stack([group_ids[members], labels[members]], 1), axis=0, return_inverse=True)
    normalized = l2_normalize(features[torch.from_numpy(members)]).cpu()
    sums = torch.zeros(int(groups.max()) + 1, features.shape[1]).index_add_(0, torch.from_numpy(groups), normalized)
    order = np.argsort(-(normalized * sums[torch.from_numpy(groups)]).sum(1).numpy(), kind="stable")
    is_medoid[members[order[np.unique(groups[order], return_index=True)[1]]]] = True
    return is_medoid
