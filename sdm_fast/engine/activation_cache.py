"""Compute the frozen activations of a run's images once, and store them in the cache directory.

They come from the ``InferenceBackbone``, so training sees the quantized and merged tokens that prediction computes.
They are stored in float32, so the last block computes from them what a whole forward pass would.
"""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sdm_fast.data.cache.file_index import get_store_name
from sdm_fast.data.cache.filling import find_uncached_indices
from sdm_fast.data.cache.row_store import RowStore
from sdm_fast.data.datasets import ImageDataset, get_inference_batch_size
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.methods.activations import Activations, get_tuned_network
from sdm_fast.models.batching import run_batches
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.models.int8_network import Int8Transformer
from sdm_fast.ops.int8_transformer import Tokens
from sdm_fast.pipeline.backbone_identity import identify_backbone
from sdm_fast.pipeline.feature_cache import open_feature_store
from sdm_fast.utils.progress import Progress

_BATCHES_PER_APPEND = 8  # per thread
_ROWS_PER_READ = 64


class _ActivationRecorder:
    """Runs a backbone, to which it adds a hook. Several threads may use it at the same time."""

    def __init__(self, backbone: InferenceBackbone) -> None:
        self.backbone = backbone
        self._thread_state = thread_state = threading.local()

        def record_input(_block: nn.Module, inputs: tuple[Any, ...]) -> None:
            tokens = inputs[0]
            values, sizes = tokens if isinstance(tokens, Tokens) else (tokens, torch.ones_like(tokens[..., 0]))
            thread_state.chunks.append((values.float(), sizes.float()))

        get_tuned_network(backbone).blocks[-1].register_forward_pre_hook(record_input)

    @torch.no_grad()
    def compute_activations(self, images: Tensor) -> Activations:
        self._thread_state.chunks = []  # An int8 block is called once for each chunk of a batch.
        features = self.backbone(images)
        tokens, token_sizes = map(torch.cat, zip(*self._thread_state.chunks))
        return Activations(features, tokens, token_sizes)


@torch.no_grad()
def _run_last_block(backbone: InferenceBackbone, activations: Activations) -> Tensor:
    """Return the features of a CPU ``backbone`` that differs from the recorded one only from that block on."""
    network = get_tuned_network(backbone)
    tokens = activations.tokens.contiguous()
    if isinstance(network, Int8Transformer):
        class_tokens = network.blocks[-1](Tokens(tokens, activations.token_sizes.contiguous()), 1)
        outputs = network.forward_head(class_tokens.values[:, 0])
    else:
        with torch.autocast("cpu", backbone.float_dtype, enabled=backbone.float_dtype != torch.float32):
            outputs = network.forward_head(network.norm(network.blocks[-1](tokens.to(network.cls_token.dtype))))
    return activations.join_features(backbone, outputs)


class ActivationCache:
    """The activations of a pretrained backbone, keyed by image content.

    Args:
        backbone: a joined backbone that no other code runs, because it gets a hook.
        decoder: the decoder of the images that the methods receive.
    """

    def __init__(self, backbone: InferenceBackbone, decoder: ImageDecoder) -> None:
        self._decoder = decoder
        self._recorder = _ActivationRecorder(backbone)
        blank_image = np.zeros((1, decoder.size, decoder.size, len(backbone.mean)), np.uint8)
        probe = self._recorder.compute_activations(backbone.preprocess_pixels(blank_image))
        self._widths = backbone.feature_dim, probe.tokens.shape[2]
        store_name = get_store_name("activations", decoder, identify_backbone(backbone).digest)
        self._store = RowStore(store_name, (probe.to_rows().shape[1],), np.float32)

    def map_rows(self, images: ImageDataset) -> tuple[np.ndarray, np.ndarray]:
        """Compute the missing rows. Return the memory-mapped store, and the (N) row indices of ``images``."""
        recorder = self._recorder
        uncached = images[find_uncached_indices(self._store, images.cache_keys)]
        chunk_size = _BATCHES_PER_APPEND * torch.get_num_threads() * get_inference_batch_size(self._decoder.size)
        with Progress("computing activations", len(uncached)) as progress:
            for start in range(0, len(uncached), chunk_size):
                chunk = uncached[start : start + chunk_size]
                outputs = run_batches(
                    recorder.backbone,
                    lambda inputs: (recorder.compute_activations(inputs).to_rows(),),
                    chunk.iter_batches(),
                )
                self._store.append(chunk.cache_keys, torch.cat([rows for (rows,) in outputs]).numpy())
                progress.advance(len(chunk))
        store, indices, _ = self._store.locate(images.cache_keys)
        return store, indices

    def _iter_activations(self, images: ImageDataset) -> Iterator[Activations]:
        """Yield the activations of consecutive groups of ``images``, on the CPU."""
        store, indices = self.map_rows(images)
        for start in range(0, len(images), _ROWS_PER_READ):
            rows: np.ndarray = store[indices[start : start + _ROWS_PER_READ]]
            yield Activations.from_rows(torch.from_numpy(rows), *self._widths)

    def load_features_and_patch_means(self, images: ImageDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, feature_dim) features of ``images``, and their (N, width) mean patch tokens."""
        features, patch_means = ([torch.empty(0, width)] for width in self._widths)
        for activations in self._iter_activations(images):
            features.append(activations.features.clone())  # A view would keep the tokens in memory.
            patch_means.append(activations.compute_patch_means())
        return torch.cat(features).numpy(), torch.cat(patch_means).numpy()

    def store_features(self, backbone: InferenceBackbone, images: ImageDataset) -> None:
        """Fill the feature cache of the pretrained or fine-tuned ``backbone`` by running only its last block.

        On a GPU this does nothing, because rounding there depends on the batch size, which ``run_batches`` fixes.
        """
        if backbone.device.type != "cpu":
            return
        feature_store = open_feature_store(identify_backbone(backbone), self._decoder)
        uncached = images[find_uncached_indices(feature_store, images.cache_keys)]
        if len(uncached):
            features = [_run_last_block(backbone, activations) for activations in self._iter_activations(uncached)]
            feature_store.append(uncached.cache_keys, torch.cat(features).numpy())
