"""Conversion of the EMA model into the model that a run saves and evaluates.

A method either trains its own heads or declares ``uses_open_set_head``. This module holds all that differs between
the two cases, behind one interface.
"""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable

from torch import Tensor

from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.engine.activation_cache import ActivationCache
from sdm_fast.engine.activation_loader import ActivationLoader
from sdm_fast.engine.distillation import build_frozen_features, build_teacher_features, compute_teacher_targets
from sdm_fast.engine.frozen_weights import copy_trainable_state, list_frozen_parameters
from sdm_fast.engine.loader import BatchLoader, build_loader
from sdm_fast.engine.regression import detect_regression
from sdm_fast.methods import Method
from sdm_fast.methods.frozen_features import FrozenFeatures
from sdm_fast.models import Backbone
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.models.signature import compute_signature
from sdm_fast.pipeline.fitting import (
    FrozenFeatureFit,
    build_inference_backbone,
    fit_on_frozen_features,
    fit_split_features,
    get_fitted_images,
    subsample_pool,
)
from sdm_fast.pipeline.model import Model, load_model
from sdm_fast.pipeline.open_set_model import build_model_state
from sdm_fast.pipeline.threshold import calibrate_threshold
from sdm_fast.runs.checkpoint import Header
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.runs.settings import Settings

logger = logging.getLogger(__name__)


class ModelFinalizer:
    """Saves a method with its own heads, and a threshold calibrated on the held-out labeled images."""

    def __init__(self, model_spec: ModelSpec, splits: DatasetSplits) -> None:
        self.model_spec = model_spec
        self.splits = splits

    def state_dict(self) -> dict[str, Tensor]:
        """Return, by reference, the tensors that a checkpoint must hold besides those of the step."""
        return {}

    def compute_frozen_features(self, model: Method) -> FrozenFeatures:
        """Fit an open-set head to the features of the pretrained backbone. ``model`` must not be trained yet."""
        return build_frozen_features(self._fit_backbone(model.backbone), self.splits.labeled.labels)

    def get_loader_factory(self) -> Callable[..., BatchLoader]:
        """Return the function with which ``TrainStep`` builds its loader."""
        return build_loader

    def finalize_model(self, ema_model: Method, step: int, train_seconds: float) -> tuple[dict[str, Tensor], Header]:
        """Return the tensors and the header of the run's model file."""
        signature = compute_signature(ema_model.backbone, self.model_spec.image_size)
        threshold = calibrate_threshold(ema_model, self.splits, self.model_spec.settings.keep)
        header = Header(self.model_spec, step, train_seconds, threshold, backbone_signature=signature)
        return ema_model.state_dict(), header

    def get_evaluation_model(self, ema_model: Method, run_directory: RunDirectory) -> Model:
        """Return a model that predicts what the model file just saved in ``run_directory`` predicts."""
        return ema_model

    def _fit_backbone(self, backbone: Backbone) -> FrozenFeatureFit:
        return self._fit_inference_backbone(build_inference_backbone(backbone, self.model_spec.settings))

    def _fit_inference_backbone(self, backbone: InferenceBackbone) -> FrozenFeatureFit:
        pool = subsample_pool(self.splits.pool, len(self.splits.classes))
        return fit_on_frozen_features(backbone, self.splits, pool, self.model_spec.settings)


class OpenSetHeadFinalizer(ModelFinalizer):
    """Saves the fine-tuned backbone with a newly fitted open-set head, or the pretrained one after a regression."""

    def __init__(self, model_spec: ModelSpec, splits: DatasetSplits, backbone: Backbone) -> None:
        super().__init__(model_spec, splits)
        self.frozen_backbone = copy_trainable_state(backbone).eval().requires_grad_(False)
        self._shared_names = set(list_frozen_parameters(backbone))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the frozen backbone's tensors, so that resuming does not need the pretrained weights file.

        Those that it shares with the trained model have the same key as in ``TrainStep.state_dict``.
        """
        return {
            f"model.backbone.{name}" if name in self._shared_names else f"frozen.{name}": tensor
            for name, tensor in self.frozen_backbone.state_dict().items()
        }

    @functools.cached_property
    def frozen_fit(self) -> FrozenFeatureFit:
        return self._fit_backbone(self.frozen_backbone)

    def compute_frozen_features(self, model: Method) -> FrozenFeatures:
        return build_frozen_features(self.frozen_fit, self.splits.labeled.labels)

    def finalize_model(self, ema_model: Method, step: int, train_seconds: float) -> tuple[dict[str, Tensor], Header]:
        tuned_backbone = copy.deepcopy(self.frozen_backbone)
        _copy_weights(ema_model.backbone, tuned_backbone)
        tuned_fit = self._fit_backbone(tuned_backbone)
        regression = detect_regression(self.frozen_fit, tuned_fit, self.splits.labeled.labels)
        if regression is None:
            return build_model_state(tuned_backbone, tuned_fit.fit_result, self.model_spec, step, train_seconds)

        message = f"fine-tuning did not help, so the model uses the unchanged pretrained backbone: {regression}."
        logger.warning(message)
        tensors, header = build_model_state(
            self.frozen_backbone, self.frozen_fit.fit_result, self.model_spec, step, train_seconds
        )
        return tensors, dataclasses.replace(header, fall_back=message)

    def get_evaluation_model(self, ema_model: Method, run_directory: RunDirectory) -> Model:
        model, _ = load_model(run_directory.path, ema_model.backbone.device)
        return model


class CachedActivationFinalizer(OpenSetHeadFinalizer):
    """Serves the teacher, the batches and both heads of ``AttentionTune`` from one forward pass for each image."""

    @functools.cached_property
    def cache(self) -> ActivationCache:
        """This is lazy, because a resumed run must first restore ``state_dict``."""
        settings = self.model_spec.settings
        return ActivationCache(build_inference_backbone(self.frozen_backbone, settings), settings.decoding)

    def compute_frozen_features(self, model: Method) -> FrozenFeatures:
        image_sets = get_fitted_images(self.splits, self.splits.pool)
        features, patch_means = zip(*map(self.cache.load_features_and_patch_means, image_sets))
        teacher_features = build_teacher_features(features, patch_means)
        teacher_fit = fit_split_features(teacher_features, self.splits, self.model_spec.settings, model.backbone.device)
        compute_targets = functools.partial(compute_teacher_targets, self.frozen_fit, teacher_fit)
        return super().compute_frozen_features(model)._replace(compute_distillation_targets=compute_targets)

    def get_loader_factory(self) -> Callable[..., BatchLoader]:
        return functools.partial(ActivationLoader, self.cache)

    def _fit_inference_backbone(self, backbone: InferenceBackbone) -> FrozenFeatureFit:
        for images in get_fitted_images(self.splits, self.splits.pool):
            self.cache.store_features(backbone, images)
        return super()._fit_inference_backbone(backbone)


def _copy_weights(source: Backbone, target: Backbone) -> None:
    """Copy the state except batch norm's ``num_batches_tracked``, which training does not maintain."""
    state = source.state_dict()
    target.load_state_dict({key: state[key] for key in state if not key.endswith("num_batches_tracked")})


def select_training_splits(splits: DatasetSplits, settings: Settings) -> DatasetSplits:
    """Subsample the pool if the method distills an open-set head, so that its per-image targets have a bounded size."""
    if not settings.uses_open_set_head:
        return splits
    return dataclasses.replace(splits, pool=subsample_pool(splits.pool, len(splits.classes)))


def create_finalizer(model: Method, model_spec: ModelSpec, splits: DatasetSplits) -> ModelFinalizer:
    """Create the finalizer that ``model`` declares. Call this before ``TrainStep`` wraps the model's backbone."""
    if model_spec.settings.caches_activations:
        return CachedActivationFinalizer(model_spec, splits, model.backbone)
    if model.uses_open_set_head:
        return OpenSetHeadFinalizer(model_spec, splits, model.backbone)
    return ModelFinalizer(model_spec, splits)
