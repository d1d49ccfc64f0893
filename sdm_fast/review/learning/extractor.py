"""The backbone of a session: a pretrained one, or that of a saved model."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from sdm_fast.config.options import resolve_pretrained_arch
from sdm_fast.data.cache.file_index import FileIndex
from sdm_fast.data.loading import FileListing
from sdm_fast.models import Backbone
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.models.text import TextEncoder, load_text_encoder
from sdm_fast.pipeline.embedding import create_decoder
from sdm_fast.pipeline.feature_cache import Features, get_cached_mask
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.lazy_backbone import LazyBackbone
from sdm_fast.review.learning.saved_model import SavedModel
from sdm_fast.review.options import BackboneOptions
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.utils.devices import select_device


class FeatureExtractor:
    """Extracts the features of image files through the feature cache.

    Attributes:
        decoder: the decoder. The loader replaces it once it has resolved the bit depth.
        saved_model: the model that ``options`` names, or None.
    """

    def __init__(self, options: BackboneOptions) -> None:
        self.device = select_device(options.device)
        self._weights = options.weights
        self.saved_model = SavedModel(options.model, options) if options.model else None
        self._backbone: InferenceBackbone | LazyBackbone
        if self.saved_model:
            self.arch = self.saved_model.spec.settings.arch
            self.decoder = self.saved_model.decoder
            self._backbone = self.saved_model.backbone
        else:
            self.arch = resolve_pretrained_arch(options.arch, options.weights)
            self.decoder = create_decoder(self.arch, options.image_size, options.bit_depth)
            self._backbone = LazyBackbone(self.arch, self.decoder.size, options.weights, self.device, options.precision)

    def get_cached_mask(self, files: FileIndex) -> np.ndarray:
        """Return the (N) mask of the ``files`` whose features are cached."""
        return get_cached_mask(self._backbone, files, self.decoder)

    def extract_features(self, paths: list[str]) -> Features:
        (features,), _ = extract_features(self._backbone, [FileListing(Path(), paths, {})], self.decoder)
        return features

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """The backbone's text tower. Accessing it raises ``InputError`` if there is none."""
        return load_text_encoder(self.arch, self._weights)

    def load_for_saving(self, classes: Sequence[str], keep: float, pool_size: int) -> tuple[Backbone, ModelSpec]:
        """Return the float32 backbone, and the specification of a model with ``classes``."""
        if self.saved_model is None:
            assert isinstance(self._backbone, LazyBackbone)
            spec = ModelSpec.from_score_job(self.arch, self.decoder, keep, list(classes), pool_size)
            return self._backbone.load_float32(), spec
        spec = self.saved_model.spec
        settings = dataclasses.replace(spec.settings, keep=keep, bit_depth=self.decoder.bit_depth)
        return self.saved_model.load_float32(), dataclasses.replace(spec, settings=settings, classes=list(classes))
