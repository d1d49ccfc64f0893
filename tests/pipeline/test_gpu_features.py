"""Files to features on a GPU: worker processes, one batch size, out-of-memory and write-behind."""

import collections
import io
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from sdm_fast.data import reader_pool
from sdm_fast.data.cache.row_store import RowStore
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.streaming import ImageStream
from sdm_fast.models import batching, build_backbone
from sdm_fast.models.inference import InferenceBackbone, get_fastest_dtype
from sdm_fast.ops import kernel_check
from sdm_fast.pipeline import feature_stream, gpu_decoding
from sdm_fast.pipeline.features import extract_features

GPU = torch.device("cuda", 0)
SIZE = 16
FILE_COUNT = 21
BATCH_SIZE = 8


@pytest.fixture
def backbone(monkeypatch):
    monkeypatch.setattr(batching, "get_gpu_batch_size", lambda *_: BATCH_SIZE)
    network = build_backbone("timm/test_vit", 3, SIZE, pretrained=False).to(GPU)
    return InferenceBackbone(network, get_fastest_dtype(GPU))


@pytest.fixture
def directory(tmp_path):
    """Returns a directory of images of different shapes. Number 3 is corrupt."""
    directory = tmp_path / "images"
    directory.mkdir()
    generator = np.random.default_rng(0)
    for index in range(FILE_COUNT):
        pixels = generator.integers(256, size=(9 + index, 30 - index, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index:02}.{'jpg' if index % 2 else 'png'}")
    (directory / "03.jpg").write_bytes(b"\xff\xd8\xff corrupt")
    return directory


@pytest.fixture
def extract_uncached(backbone, monkeypatch, tmp_path_factory):
    def extract(images, use_workers=False, resize_mode="whole_frame"):
        monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(reader_pool, "MIN_FILE_COUNT", 1 if use_workers else 10**9)
        decoder = ImageDecoder(SIZE, resize_mode=resize_mode)
        (result,), _ = extract_features(backbone, [ImageStream.from_sources(images, decoder)], decoder)
        return result

    monkeypatch.setattr(reader_pool, "_MAX_WORKER_COUNT", 2)
    return extract


def assert_same_features(result, expected):
    assert len(result.paths) == FILE_COUNT - 1
    assert list(result.skipped.values()) == list(expected.skipped.values())
    np.testing.assert_array_equal(result.features, expected.features)


@pytest.mark.gpu
def test_extract_features_is_independent_of_job(extract_uncached, directory):
    expected = extract_uncached(directory)
    assert len(np.unique(expected.features, axis=0)) == FILE_COUNT - 1
    assert_same_features(extract_uncached(directory, use_workers=True), expected)
    np.testing.assert_array_equal(extract_uncached(expected.paths[13]).features, expected.features[13:14])
    np.testing.assert_array_equal(extract_uncached(expected.paths[::-2]).features, expected.features[::-2])
    np.testing.assert_array_equal(extract_uncached(Image.open(expected.paths[0])).features, expected.features[:1])


@pytest.mark.gpu
def test_workers_crop_members_of_sequential_archive(extract_uncached, directory, tmp_path):
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        for path in sorted(directory.iterdir(), reverse=True):
            archive.add(path, path.name)
    result = extract_uncached(tmp_path / "images.tar", use_workers=True, resize_mode="center_crop")
    assert_same_features(result, extract_uncached(directory, resize_mode="center_crop"))


@pytest.mark.gpu
def test_workers_resize_if_kernel_fails_its_check(extract_uncached, directory, monkeypatch):
    monkeypatch.setattr(kernel_check, "_verified", set())
    monkeypatch.setattr(kernel_check, "_rejected", set())
    monkeypatch.setattr(reader_pool, "_MAX_WORKER_COUNT", 1)  # Each worker imports torch.
    monkeypatch.setattr(
        gpu_decoding, "_resize_frames", lambda block, count, size: block.new_zeros(count, size, size, 3)
    )
    assert_same_features(extract_uncached(directory, use_workers=True), extract_uncached(directory))


@pytest.mark.gpu
def test_run_batches_halves_batch_size_on_out_of_memory(backbone):
    pixels = np.random.default_rng(0).integers(256, size=(11, SIZE, SIZE, 3), dtype=np.uint8)
    expected = backbone.embed_batches([pixels])
    batch_sizes = []

    def embed_if_small(inputs, max_size=2):
        batch_sizes.append(len(inputs))
        if len(inputs) > max_size:
            inputs.new_empty(torch.cuda.mem_get_info()[1])
        return (backbone(inputs),)

    outputs = batching.run_batches(backbone, embed_if_small, np.array_split(pixels, 3))
    assert batch_sizes == [8, 4, *[2] * 6]
    np.testing.assert_allclose(torch.cat([features for (features,) in outputs]), expected, atol=0.05)
    with pytest.raises(torch.OutOfMemoryError):
        batching.run_batches(backbone, lambda inputs: embed_if_small(inputs, max_size=0), [pixels])


def test_append_chunks_keeps_rows_before_interrupt_and_raises_write_errors():
    def iter_chunks():
        yield from np.ones((2, 3, 4), np.float32)
        raise KeyboardInterrupt

    store = RowStore("write-behind", (4,), np.float32)
    keys = np.arange(7, dtype=np.uint64)
    with pytest.raises(KeyboardInterrupt):
        feature_stream.append_chunks(store, collections.deque(keys), iter_chunks())
    assert store.contains(keys).tolist() == [True] * 6 + [False]
    store.append = lambda keys, rows: io.BytesIO().fileno()
    with pytest.raises(OSError, match="fileno"):
        feature_stream.append_chunks(store, collections.deque(keys), [np.ones((1, 4))])
