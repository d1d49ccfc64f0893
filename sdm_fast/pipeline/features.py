"""Stage 2: extract the features of any samples, in one process or in all that torchrun started."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from sdm_fast.data.cache.eviction import evict_expired_daily
from sdm_fast.data.cache.file_index import FileIndex, scan_files
from sdm_fast.data.datasets import ImageDataset
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.loading import FileListing
from sdm_fast.data.streaming import ImageStream
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.pipeline.dataset import Embeddings, Samples
from sdm_fast.pipeline.feature_cache import (
    Features,
    extract_file_features,
    extract_pixel_features,
    read_cached_features,
)
from sdm_fast.pipeline.feature_gathering import gather_features
from sdm_fast.pipeline.feature_stream import iter_feature_chunks
from sdm_fast.pipeline.lazy_backbone import LazyBackbone
from sdm_fast.utils.distributed import DistributedContext


def _get_cacheable_paths(samples: Samples, use_cache: bool) -> list[str] | None:
    if isinstance(samples, FileListing):
        return samples.paths
    return samples.file_paths if isinstance(samples, ImageStream) and use_cache else None


def _extract_stream_features(backbone: InferenceBackbone, stream: ImageStream, decoder: ImageDecoder) -> Features:
    stream.resolve_bit_depth(decoder)
    chunks = iter_feature_chunks(backbone, iter(stream), stream.image_count)
    features = np.concatenate([np.empty((0, backbone.feature_dim), np.float32), *chunks])
    order = stream.get_input_order()
    return Features(features[order], [stream.paths[index] for index in order], stream.skipped)


def _load_backbone(backbone: InferenceBackbone | LazyBackbone) -> InferenceBackbone:
    return backbone.load() if isinstance(backbone, LazyBackbone) else backbone


def _extract_shard_features(
    backbone: InferenceBackbone | LazyBackbone, shards: Sequence[FileIndex], decoder: ImageDecoder
) -> list[Features]:
    """Return the features of each shard. A ``LazyBackbone`` is built only if those of some file are not cached."""
    if shards and isinstance(backbone, LazyBackbone):
        identity = None if backbone.is_loaded else backbone.find_identity()
        if identity and (cached := read_cached_features(identity, shards, decoder)):
            return cached
        backbone.record_identity()
    return [extract_file_features(_load_backbone(backbone), shard, decoder) for shard in shards]


def _merge_shards(local: Features, paths: list[str], distributed: DistributedContext) -> Features:
    result = gather_features(distributed, local, paths) if distributed.world_size > 1 else local
    return result._replace(skipped={path: result.skipped[path] for path in paths if path in result.skipped})


def extract_features(
    backbone: InferenceBackbone | LazyBackbone | None,
    sample_sets: Sequence[Samples],
    decoder: ImageDecoder | None,
    distributed: DistributedContext | None = None,
    *,
    use_cache: bool = True,
) -> tuple[list[Features], ImageDecoder | None]:
    """Extract the features of each set of samples.

    Files and decoded datasets go through the feature cache; a stream of in-memory images does not. Each rank reads its
    shard of the files and caches what it computes, so a repeated job, at any world size, computes only what is missing
    from the cache of the rank that now gets it.

    Args:
        backbone: the network; None if all sets are ``Embeddings``.
        sample_sets: the samples. The high-bit-depth files of all sets are decoded at one bit depth.
        decoder: how images are decoded; None if all sets are ``Embeddings``.
        distributed: the processes that share the files. All must call this function, and only rank 0 gets complete
            results. By default this process does all the work.
        use_cache: False also bypasses the cache for an ``ImageStream`` of files.

    Returns:
        The ``Features`` of each set, and ``decoder`` with its bit depth resolved.

    Raises:
        InputError: the features are not finite, or a file that an ``ImageStream`` may not skip cannot be read.
    """
    if backbone is None or decoder is None:
        embeddings = [samples for samples in sample_sets if isinstance(samples, Embeddings)]
        assert len(embeddings) == len(sample_sets)
        return [Features(samples.features, paths=[], skipped={}) for samples in embeddings], decoder

    distributed = distributed or DistributedContext(backbone.device)
    path_lists = [_get_cacheable_paths(samples, use_cache) for samples in sample_sets]
    scan_shard = functools.partial(scan_files, decoder=decoder, use_reader_pool=backbone.device.type == "cuda")
    shards = [scan_shard(distributed.shard_items(paths)) for paths in path_lists if paths is not None]
    local_groups = [group for shard in shards for group in shard.get_bit_depth_groups()]
    decoder = decoder.resolve_bit_depth(list(itertools.chain(*distributed.all_gather_object(local_groups))))

    shard_features = iter(_extract_shard_features(backbone, shards, decoder))
    results = []
    for samples, paths in zip(sample_sets, path_lists):
        if paths is not None:
            result = _merge_shards(next(shard_features), paths, distributed)
            if isinstance(samples, ImageStream):
                samples.record_skipped(result.skipped)
        elif isinstance(samples, ImageStream):
            result = _extract_stream_features(_load_backbone(backbone), samples, decoder)
        else:
            assert isinstance(samples, ImageDataset)
            features = extract_pixel_features(_load_backbone(backbone), samples, decoder)
            result = Features(features, samples.paths.tolist(), skipped={}, digests=samples.digests)
        results.append(result)
    if shards and distributed.is_main_process:
        evict_expired_daily()
    return results, decoder
