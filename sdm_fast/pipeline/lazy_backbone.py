"""A pretrained backbone that is built only when a feature is missing from the cache.

A feature store is named after the built network, which takes seconds to import, load and hash. So the cache also
records which network each recipe has produced. A recipe is everything that building reads, and is quick to compute.
"""

import importlib.util
import threading
from pathlib import Path

import numpy as np
import torch
import xxhash

from sdm_fast.data.cache.file_index import get_file_digest
from sdm_fast.data.cache.row_store import RowStore, suppress_read_only_errors
from sdm_fast.errors import InputError
from sdm_fast.models import Backbone, build_backbone, catalog
from sdm_fast.models.inference import (
    InferenceBackbone,
    get_numerics_key,
    load_inference_backbone,
    resolve_inference_dtype,
)
from sdm_fast.models.seeding import fork_seeded_rng
from sdm_fast.pipeline.backbone_identity import BackboneIdentity, identify_backbone

# Installing or editing one of these can change what a recipe builds.
_BUILDING_PACKAGES = ("sdm_fast.models", "timm")


def load_backbone(arch: str, image_size: int, weights: Path | None, device: torch.device) -> Backbone:
    """Return the pretrained RGB backbone ``arch`` on ``device``. ``image_size`` is the size of the job's decoder."""
    with fork_seeded_rng(0):
        backbone = build_backbone(arch, 3, image_size, weights=weights)
    return backbone.to(device)


def get_weight_digests(arch: str, weights: Path | None) -> tuple[int, ...]:
    """Return the content digests of the local files that ``arch`` loads from ``weights``, or () if there are none."""
    if weights is None:
        return ()
    paths = catalog.locate_weights(arch, weights) if arch in catalog.NAMED_BACKBONES else [weights]
    return tuple(get_file_digest(path) for path in paths if path.is_file())


def _get_code_version() -> list[tuple[str, int, int]]:
    """Return the path, size and modification time of the modules in ``_BUILDING_PACKAGES``, without importing timm."""
    specs = filter(None, map(importlib.util.find_spec, _BUILDING_PACKAGES))
    paths = [path for spec in specs for path in sorted(Path(str(spec.origin)).parent.glob("*.py"))]
    return [(str(path), status.st_size, status.st_mtime_ns) for path, status in zip(paths, map(Path.stat, paths))]


def _open_recipe_store() -> RowStore:
    return RowStore("backbones", (len(BackboneIdentity._fields),), np.uint64)


class LazyBackbone:
    """The recipe of a pretrained ``InferenceBackbone``. The methods are thread-safe.

    Args:
        arch: a named backbone, or ``timm/<name>``.
        image_size: the size of the job's decoder.
        weights: local weights, or None to download them.
        device: where the network runs.
        precision: "auto", "fp32", "bf16" or "fp16".
    """

    def __init__(
        self, arch: str, image_size: int, weights: Path | None, device: torch.device, precision: str = "auto"
    ) -> None:
        self.arch = arch
        self.image_size = image_size
        self.weights = weights
        self.device = device
        self.dtype = resolve_inference_dtype(precision, device, arch)
        self._weight_digests = get_weight_digests(arch, weights)
        self._code_version = _get_code_version()
        self._loaded: InferenceBackbone | None = None
        self._lock = threading.Lock()

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def _get_recipe_keys(self) -> np.ndarray | None:
        """Return the recipe's (1,) key, or None if the weights are a hub model's latest revision, which may change."""
        if not (self._weight_digests if self.weights else catalog.has_pinned_weights(self.arch)):
            return None
        numerics_key = get_numerics_key(self.dtype, self.device)
        recipe = self.arch, self.image_size, self._weight_digests, numerics_key, self._code_version
        return np.array([xxhash.xxh3_64_intdigest(ascii(recipe).encode())], np.uint64)

    def _check_weights_unchanged(self) -> None:
        if get_weight_digests(self.arch, self.weights) != self._weight_digests:
            raise InputError(f"--weights {self.weights} changed while this job was running; run it again")

    def find_identity(self) -> BackboneIdentity | None:
        """Return the identity of the network without building it, or None if the cache has no record of it."""
        if self._loaded is not None:
            return identify_backbone(self._loaded)
        keys = self._get_recipe_keys()
        store = _open_recipe_store()
        if keys is None or not store.contains(keys).all():
            return None
        return BackboneIdentity(*store.gather(keys)[0].tolist())

    def record_identity(self) -> None:
        """Build the network, and record its identity in the cache for ``find_identity`` in later jobs."""
        row = np.array([identify_backbone(self.load())], np.uint64)
        keys = self._get_recipe_keys()
        store = _open_recipe_store()
        if keys is not None and not (store.contains(keys).all() and np.array_equal(store.gather(keys), row)):
            with suppress_read_only_errors():
                store.append(keys, row)

    def load_float32(self) -> Backbone:
        """Build a new copy of the network without inference optimizations, as a saved model needs it."""
        backbone = load_backbone(self.arch, self.image_size, self.weights, self.device)
        self._check_weights_unchanged()
        return backbone

    def load(self) -> InferenceBackbone:
        """Return the network, which the first call builds."""
        with self._lock:
            if self._loaded is None:
                loaded = load_inference_backbone(self.arch, self.image_size, self.weights, self.device, self.dtype)
                self._check_weights_unchanged()
                self._loaded = loaded
            return self._loaded
