"""Identify a built backbone by everything that determines its features."""

import weakref
from typing import NamedTuple

import torch
import xxhash

from sdm_fast.models.inference import InferenceBackbone


class BackboneIdentity(NamedTuple):
    """What the feature cache needs to know about a backbone."""

    digest: int  # a 64-bit hash of the architecture, the weights, the normalization and the precision
    feature_dim: int


# An InferenceBackbone is frozen, so its weights are hashed once and not at every call of `Predictor.predict`.
_identities: weakref.WeakKeyDictionary[InferenceBackbone, BackboneIdentity] = weakref.WeakKeyDictionary()


def _describe_network(backbone: InferenceBackbone) -> str:
    hasher = xxhash.xxh3_128()
    for tensor in backbone.network.state_dict().values():
        hasher.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return f"{backbone.network!r} {hasher.hexdigest()}"


def identify_backbone(backbone: InferenceBackbone) -> BackboneIdentity:
    """Return the identity of ``backbone``. Equal networks share cached features, however they were loaded."""
    if backbone not in _identities:
        description = repr((_describe_network(backbone), backbone.mean, backbone.std, backbone.numerics_key))
        _identities[backbone] = BackboneIdentity(xxhash.xxh3_64_intdigest(description.encode()), backbone.feature_dim)
    return _identities[backbone]
