"""Find bursts: near-duplicate images that are close to each other in path order."""

import numpy as np
import torch

from sdm_fast.openset import deduplication, nodes
from sdm_fast.openset.features import BATCH_SIZE, check_features, load_features
from sdm_fast.openset.sampling import get_fixed_permutation

WINDOW = 64  # preceding samples that each sample is compared with
REFERENCE_SAMPLE_COUNT = 2048
REFERENCE_RANK = 20
# A burst is displayed as one image, so its radius is smaller than that of the head's near-duplicates.
RADIUS_FACTOR = 0.6  # of the squared radius


def find_bursts(pool: np.ndarray, device: torch.device) -> np.ndarray:
    """Return the (M) index of the first sample in each sample's burst. Equal samples form a burst at any distance.

    Args:
        pool: (M, d) features in path order. The array may be memory-mapped.
        device: the device of the computation.

    Example:
        >>> pool = np.random.default_rng(0).normal(size=(50, 16))
        >>> pool[11] = pool[10] + 0.01
        >>> find_bursts(pool, torch.device("cpu"))[9:13].tolist()
        [9, 10, 10, 12]
    """
    check_features("the pool", pool)
    links = np.arange(len(pool))
    if len(pool) == 0:
        return links
    with torch.autocast(device.type, enabled=False):
        sample = load_features("the pool", pool, get_fixed_permutation(len(pool))[:REFERENCE_SAMPLE_COUNT], device)
        detector = deduplication.create_duplicate_detector(sample)
        reference = detector.compute_fingerprints(sample)
        rank = min(REFERENCE_RANK, (len(pool) + 1) // 2)
        radius = (RADIUS_FACTOR * nodes.compute_typical_squared_radius(reference, rank)).sqrt()
        hashes = np.empty(len(pool), np.uint64)
        previous = reference[:0]
        for offset in range(0, len(pool), BATCH_SIZE):
            indices = np.arange(offset, min(offset + BATCH_SIZE, len(pool)))
            features = load_features("the pool", pool, indices, device)
            hashes[indices] = deduplication.hash_samples(features)
            window = torch.cat([previous, detector.compute_fingerprints(features)])
            is_linked = torch.cdist(window[len(previous) :], window) <= radius
            is_linked = is_linked.tril_(len(previous)).triu_(len(previous) - WINDOW)
            is_linked.diagonal(len(previous)).fill_(True)
            links[indices] = offset - len(previous) + is_linked.max(1).indices.cpu().numpy()
            previous = window[-WINDOW:]
    # Only a burst's first sample accepts links, so that a gradually changing sequence does not become one burst.
    for index in np.flatnonzero(links != np.arange(len(pool))).tolist():
        if links[links[index]] != links[index]:
            links[index] = index
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    links = links[first_indices[inverse]]
    return links[links]
