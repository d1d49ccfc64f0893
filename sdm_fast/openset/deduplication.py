"""Duplicate detection.

*Duplicates* have equal features up to rounding error. Only they share a label with certainty. *Near-duplicates*, such
as the frames of a burst, are much closer to each other than to the rest of the pool. They count as one observation in
the graph and in cross-validation. No fixed distance defines them: frames of one burst can be further apart than
different pictures from one fixed camera.
"""

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from sdm_fast.openset.buffers import BufferModule
from sdm_fast.openset.features import BATCH_SIZE
from sdm_fast.ops.top_k import compute_squared_distances, find_top_k
from sdm_fast.reference.transport import l2_normalize

FINGERPRINT_DIM = 64  # A random projection to this dimension has a relative error of 18% in a squared distance.
MAX_SQUARED_DISTANCE = 1e-6  # between duplicates: the resolution of a float32 matmul on L2-normalized features
SHORTLIST_DIM = 15  # leading fingerprint dimensions, in which duplicates are also the nearest candidates
SHORTLIST_SIZE = 4
COMPARISON_WINDOW = 8192  # preceding samples that each sample is compared with, which keeps the time linear


class DuplicateDetector(BufferModule):
    """Compares samples by fingerprints, which are random projections of their L2-normalized features."""

    mean: Tensor  # (d)
    projection: Tensor  # (d, fingerprint dim)
    max_squared_distance: Tensor  # () between the fingerprints of duplicates

    def compute_fingerprints(self, features: Tensor) -> Tensor:
        return self.project_normalized(l2_normalize(features))

    def project_normalized(self, normalized: Tensor) -> Tensor:
        """Return the fingerprints of features that are already L2-normalized."""
        return F.linear(normalized, self.projection.T, -self.mean @ self.projection)

    def find_duplicates(self, fingerprints: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index of each fingerprint's nearest duplicate among the candidates, and whether it has one."""
        size = min(SHORTLIST_SIZE, len(candidates))
        shortlist = _find_nearest(fingerprints[:, :SHORTLIST_DIM], candidates[:, :SHORTLIST_DIM], size)
        squared_distances, ranks = compute_squared_distances(fingerprints, candidates, shortlist).min(1, keepdim=True)
        return shortlist.gather(1, ranks)[:, 0], squared_distances[:, 0] <= self.max_squared_distance


def create_duplicate_detector(features: Tensor) -> DuplicateDetector:
    """Create a detector that is centered on ``features`` (n, d), which reduces its rounding error."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(features.shape[1], FINGERPRINT_DIM, generator=generator) / FINGERPRINT_DIM**0.5
    return DuplicateDetector(
        mean=l2_normalize(features[:BATCH_SIZE]).mean(0),
        projection=projection.to(features),
        max_squared_distance=features.new_tensor(MAX_SQUARED_DISTANCE),
    )


def _find_nearest(queries: Tensor, candidates: Tensor, count: int) -> Tensor:
    """Return the indices of each query's ``count`` nearest candidates, by ascending Euclidean distance."""
    # With one more dimension, the inner product is q·c - |c|² / 2, which orders the candidates as the distance does.
    augmented = torch.cat([candidates, candidates.square().sum(1, keepdim=True) / -2], 1)
    return find_top_k(F.pad(queries, (0, 1), value=1), augmented, count)[1]


def find_kth_nearest(queries: Tensor, candidates: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the index of each query's ``rank``-th nearest candidate, and their squared Euclidean distance."""
    indices = _find_nearest(queries, candidates, rank)[:, -1:]
    return indices[:, 0], compute_squared_distances(queries, candidates, indices)[:, 0]


def hash_samples(features: Tensor) -> np.ndarray:
    """Return a 64-bit hash of each sample of ``features`` (n, d)."""
    return np.array([xxhash.xxh3_64_intdigest(sample.tobytes()) for sample in features.cpu().numpy()], np.uint64)


def find_representatives(fingerprints: Tensor, squared_radii: Tensor, labels: np.ndarray) -> np.ndarray:
    """Group the near-duplicates that have equal ``labels``, and return the index of each sample's representative.

    A sample links to the first sample within its radius. Unlike connected components, following those links does not
    merge a gradually changing sequence into one group.
    """
    order = np.argsort(labels, kind="stable")
    sorted_labels = torch.from_numpy(labels[order]).to(fingerprints.device)
    fingerprints = fingerprints[torch.from_numpy(order)]
    radii = squared_radii[torch.from_numpy(order)].sqrt()
    links = np.empty(len(labels), np.int64)
    for offset in range(0, len(labels), BATCH_SIZE):
        batch = slice(offset, offset + BATCH_SIZE)
        window = slice(max(0, offset - COMPARISON_WINDOW), offset + BATCH_SIZE)
        is_linked = torch.cdist(fingerprints[batch], fingerprints[window]) <= radii[batch, None]
        is_linked &= sorted_labels[batch, None] == sorted_labels[window]
        is_linked.diagonal(offset - window.start).fill_(True)
        links[order[batch]] = order[window.start + is_linked.max(1).indices.cpu().numpy()]
    while not np.array_equal(links, links[links]):
        links = links[links]
    return links
