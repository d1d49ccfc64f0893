"""Load the model of a run, and run a model outside training."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.methods import Method
from sdm_fast.models import build_backbone
from sdm_fast.models.batching import run_batches
from sdm_fast.models.inference import InferenceBackbone, resolve_inference_dtype
from sdm_fast.models.int8_loading import restore_int8_backbone
from sdm_fast.models.seeding import fork_seeded_rng
from sdm_fast.models.signature import check_signature
from sdm_fast.openset import OpenSetHead
from sdm_fast.pipeline.open_set_model import OpenSetModel
from sdm_fast.runs.checkpoint import Header, TensorFile, load_tensor_file
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.utils.batch_parallel import map_batches

Model = Method | OpenSetModel

_HEAD_BATCH_SIZE = 1024  # feature vectors per call of a model's heads
_HEAD_PREFIX = "head."  # of the state_dict keys of OpenSetModel.head
_NETWORK_PREFIX = "backbone.network."


class NonFiniteOutputError(InputError):
    """A model returned NaN or infinity, which must never be reported as a score."""


class ModelOutputs(NamedTuple):
    """The outputs of a model for M samples, on the CPU."""

    features: Tensor  # (M, feature_dim), or (M, 0) unless requested
    logits: Tensor  # (M, class_count)
    scores: Tensor  # (M) inlier scores


def _select_tensors(saved: TensorFile, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in saved.tensors.items() if key.startswith(prefix)}


def _read_model_file(run_directory: Path) -> TensorFile:
    model_path = RunDirectory(run_directory).model
    if not model_path.is_file():
        raise InputError(
            f"{run_directory} contains no trained model: {model_path.name} is written at a run's first evaluation"
        )
    return load_tensor_file(model_path)


def _restore_float32_model(saved: TensorFile, device: torch.device) -> Model:
    spec = saved.header.model_spec
    signature = saved.header.backbone_signature
    model: Model
    if saved.header.has_open_set_head:
        with fork_seeded_rng(0):
            backbone = build_backbone(
                spec.settings.arch, spec.channels, spec.image_size, pretrained=False, signature=signature
            )
        model = OpenSetModel(backbone, OpenSetHead.from_state_dict(_select_tensors(saved, _HEAD_PREFIX))).to(device)
    else:
        model = spec.build_model(device, signature=signature)
    model.eval().requires_grad_(False)
    saved.restore_state(model.state_dict())
    check_signature(model.backbone, spec.image_size, signature, saved.path)
    return model


def _restore_int8_model(saved: TensorFile) -> OpenSetModel | None:
    """Quantize the saved weights directly, or return None if that needs timm, whose import alone takes seconds."""
    spec = saved.header.model_spec
    if not saved.header.has_open_set_head or spec.channels != 3:
        return None
    backbone = restore_int8_backbone(spec.settings.arch, spec.image_size, _select_tensors(saved, _NETWORK_PREFIX))
    if backbone is None:
        return None
    head = OpenSetHead.from_state_dict(_select_tensors(saved, _HEAD_PREFIX))
    saved.restore_state(head.state_dict(prefix=_HEAD_PREFIX))
    return OpenSetModel(backbone, head).eval().requires_grad_(False)


def load_float32_model(run_directory: Path, device: torch.device) -> tuple[Model, Header]:
    """Load the model of a run as it was saved, with no inference optimization.

    Returns:
        The model in evaluation mode, and the header of its file.

    Raises:
        InputError: ``run_directory`` contains no model file, the file is invalid, or the rebuilt backbone does
            not reproduce its signature.
    """
    saved = _read_model_file(run_directory)
    return _restore_float32_model(saved, device), saved.header


def load_model(run_directory: Path, device: torch.device, precision: str = "auto") -> tuple[Model, Header]:
    """Load the model of a run, and replace its backbone with an ``InferenceBackbone``.

    ``precision="auto"`` selects the precision at which the threshold was calibrated: the device's fastest for a model
    with an open-set head, and float32 for the heads of the papers' methods.
    """
    saved = _read_model_file(run_directory)
    header = saved.header
    if precision == "auto" and not header.has_open_set_head:
        precision = "fp32"
    dtype = resolve_inference_dtype(precision, device, header.model_spec.settings.arch)
    model = (_restore_int8_model(saved) if dtype == torch.int8 else None) or _restore_float32_model(saved, device)
    model.backbone = InferenceBackbone(model.backbone, dtype)
    return model, header


def get_inference_backbone(model: Model) -> InferenceBackbone:
    """Return the backbone of a model that ``load_model`` loaded."""
    assert isinstance(model.backbone, InferenceBackbone)
    return model.backbone


def predict_images(model: Model, batches: Iterable[np.ndarray], *, return_features: bool = False) -> ModelOutputs:
    """Run the whole model on batches of (B, H, W, C) uint8 pixels, without the feature cache."""

    def predict_batch(inputs: Tensor) -> ModelOutputs:
        features, logits, scores = model.predict(inputs)
        return ModelOutputs(features if return_features else features.new_empty(len(features), 0), logits, scores)

    batch_outputs = run_batches(model.backbone, predict_batch, batches)
    feature_dim = model.backbone.feature_dim if return_features else 0
    return _check_finite(_concatenate_outputs(batch_outputs, feature_dim, model.class_count))


def iter_head_outputs(model: Model, features: np.ndarray) -> Iterator[ModelOutputs]:
    """Run the model's heads on (M, feature_dim) features, which may be memory-mapped, and yield each batch."""
    device = next(itertools.chain(model.parameters(), model.buffers())).device  # The backbone may be an identity.

    @torch.no_grad()
    def predict_batch(start: int) -> ModelOutputs:
        batch = torch.from_numpy(features[start : start + _HEAD_BATCH_SIZE]).to(device)
        logits, scores = model.predict_from_features(batch)
        return _check_finite(ModelOutputs(torch.empty(len(batch), 0), logits.cpu(), scores.cpu()))

    return map_batches(predict_batch, range(0, len(features), _HEAD_BATCH_SIZE), device)


def predict_features(model: Model, features: np.ndarray) -> ModelOutputs:
    """Run the model's heads on (M, feature_dim) features of its backbone."""
    return _concatenate_outputs(iter_head_outputs(model, features), 0, model.class_count)


def predict_labels(model: Model, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reduce each batch of ``iter_head_outputs`` to its top class, so that memory does not grow with the classes.

    Returns:
        The inlier scores, the predicted class indices and their probabilities, each of shape (M).
    """
    scores = np.empty(len(features), np.float32)
    labels = np.empty(len(features), np.int64)
    confidence = np.empty(len(features), np.float32)
    start = 0
    for outputs in iter_head_outputs(model, features):
        batch = slice(start, start + len(outputs.scores))
        top_class = outputs.logits.softmax(1).max(1)
        scores[batch] = outputs.scores.numpy()
        labels[batch] = top_class.indices.numpy()
        confidence[batch] = top_class.values.numpy()
        start = batch.stop
    return scores, labels, confidence


def _concatenate_outputs(batches: Iterable[tuple[Tensor, ...]], feature_dim: int, class_count: int) -> ModelOutputs:
    empty_batch = torch.empty(0, feature_dim), torch.empty(0, class_count), torch.empty(0)
    return ModelOutputs(*(torch.cat(tensors) for tensors in zip(empty_batch, *batches)))


def _check_finite(outputs: ModelOutputs) -> ModelOutputs:
    if not (outputs.logits.isfinite().all() and outputs.scores.isfinite().all()):
        raise NonFiniteOutputError("the model's outputs are NaN or infinite: it is corrupt, or its training diverged")
    return outputs
