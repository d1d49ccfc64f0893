"""`Predictor` inside other programs: threads, daemon processes, and images in memory."""

import io
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdm_fast import InputError, Predictor, process
from sdm_fast.data.decoding import ImageDecoder, preprocess
from sdm_fast.utils import parallel
from tests.support import load_images, run_training, write_class_directories

pytestmark = pytest.mark.xdist_group("predictor")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, training_flags):
    directory = tmp_path_factory.mktemp("predictor")
    run_training(*training_flags, "--steps", 40, directory)
    return directory


@pytest.fixture
def readable_paths(training_flags):
    return sorted((training_flags[5] / "bee").iterdir())


def test_predictor_raises_on_named_unreadable_file(run_directory, readable_paths, tmp_path):
    predictor = Predictor(run_directory)
    corrupt = tmp_path / "corrupt.jpg"
    corrupt.write_text("no image")
    with pytest.raises(InputError, match="corrupt.jpg cannot be read"):
        predictor.predict([readable_paths[0], corrupt, readable_paths[1]])

    rows = predictor.predict([readable_paths[0], corrupt, readable_paths[1]], skip_unreadable=True)
    assert [row.path for row in rows] == [str(readable_paths[0]), str(readable_paths[1])]
    assert list(predictor.skipped) == [str(corrupt)]

    assert len(predictor.predict([readable_paths[0].parent, tmp_path])) == len(readable_paths)
    assert list(predictor.skipped) == [str(corrupt)]


def get_process_state():
    return (
        Image.MAX_IMAGE_PIXELS,
        list(warnings.filters),
        torch.get_rng_state().tolist(),
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.allow_tf32,
        torch.is_grad_enabled(),
        sys.stdout,
    )


def test_predictor_isolates_skipped_files_per_thread(run_directory, readable_paths, tmp_path):
    predictor = Predictor(run_directory)
    expected = predictor.predict(readable_paths * 8)
    barrier = threading.Barrier(4)

    def predict_in_thread(number):
        own_file = tmp_path / f"{number}.jpg"
        own_file.touch()
        Predictor(run_directory)
        rows = predictor.predict([*readable_paths * 8, own_file], skip_unreadable=True)
        barrier.wait(60)
        return rows == expected and list(predictor.skipped) == [str(own_file)]

    before = get_process_state()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(predict_in_thread, range(4)))
    assert get_process_state() == before


LIBRARY_SCRIPT = """
import json, logging, os, random, signal, sys, warnings
from pathlib import Path
import numpy as np, torch
from PIL import Image
from sdm_fast import Predictor
from sdm_fast.config import Config
from sdm_fast.engine.training import train
from sdm_fast.ops import native

def get_state():
    return {
        "pillow": Image.MAX_IMAGE_PIXELS,
        "warnings": [str(rule) for rule in warnings.filters if rule[0] == "ignore" and rule[2] is Warning],
        "generators": [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()],
        "cudnn": torch.backends.cudnn.benchmark,
        "signals": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "nccl": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"),
    }

del native.module.set_malloc_thresholds
before = get_state()
labeled, pool, out = sys.argv[1:]
train(Config(labeled=labeled, unlabeled=pool, out=out, arch="small", image_size=16, steps=2, batch_size=2))
Predictor(out).predict(labeled)
print(json.dumps([name for name, value in get_state().items() if value != before[name]]))
"""


@pytest.mark.slow
def test_train_and_predictor_preserve_process_state(training_flags, tmp_path):
    # The pool is large enough to be read by worker processes.
    pool = write_class_directories(tmp_path / "pool", "ab", 260, size=(8, 8))
    command = [sys.executable, "-c", LIBRARY_SCRIPT, training_flags[1], pool, tmp_path / "run"]
    assert json.loads(subprocess.check_output(command)) == []


def test_predictor_works_in_daemon_process(run_directory, readable_paths, tmp_path, monkeypatch):
    # This flag is what makes starting a child process fail in a real daemon process.
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    predictor = pickle.loads(pickle.dumps(Predictor(run_directory)))
    assert len(predictor.predict(readable_paths * 200)) == 2000
    images, _ = load_images(write_class_directories(tmp_path, "ab", 260, size=(8, 8)), ImageDecoder(8))
    assert len(images) == 520


def test_predictor_starts_no_process_for_few_images(run_directory, readable_paths, monkeypatch):
    monkeypatch.delattr(parallel, "map_in_processes")
    for count in (1, 8, 10):
        assert len(Predictor(run_directory).predict(readable_paths[:count])) == count


def make_jpeg(width, height, seed, orientation=1):
    """Return a JPEG with structure at several scales."""
    generator = np.random.default_rng(seed)
    layers = []
    for cells in (4, 16, 64):
        noise = Image.fromarray(generator.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        layers.append(np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC)))
    exif = Image.Exif()
    exif[0x0112] = orientation
    encoded = io.BytesIO()
    Image.fromarray(np.mean(layers, 0).astype(np.uint8)).save(encoded, "JPEG", quality=92, exif=exif, subsampling=0)
    return encoded.getvalue()


@given(width=st.integers(40, 700), height=st.integers(40, 700), orientation=st.integers(1, 8))
def test_decoder_gives_same_pixels_for_jpeg_pillow_image_and_png(width, height, orientation):
    decoder = ImageDecoder(32)
    content = make_jpeg(width, height, width, orientation)
    from_file = decoder.decode_stream(io.BytesIO(content)).astype(int)

    opened = Image.open(io.BytesIO(content))
    as_png = io.BytesIO()
    opened.save(as_png, "PNG", exif=opened.getexif(), compress_level=0)
    as_png.seek(0)
    others = decoder.convert_image(opened), decoder.convert_image(opened.convert("RGB"))
    for pixels in (*others, decoder.decode_stream(as_png)):
        assert np.abs(pixels - from_file).mean() < 0.6
    assert opened.size == (width, height)


def test_predictor_gives_same_confidence_for_path_and_pillow_image(run_directory, tmp_path):
    paths = [tmp_path / f"{seed}.jpg" for seed in range(8)]
    for seed, path in enumerate(paths):
        path.write_bytes(make_jpeg(70 + 41 * seed, 300 - 29 * seed, seed))
    predictor = Predictor(run_directory)
    in_memory = predictor.predict([Image.open(path).convert("RGB") for path in paths])
    for from_path, from_memory in zip(predictor.predict(paths), in_memory, strict=True):
        assert from_path.confidence == pytest.approx(from_memory.confidence, abs=0.02)


def test_decoder_reduces_large_jpeg_while_decoding(monkeypatch):
    content = make_jpeg(800, 640, 0)
    sizes = []
    composite_alpha = preprocess._composite_alpha
    monkeypatch.setattr(
        preprocess, "_composite_alpha", lambda image: sizes.append(image.size) or composite_alpha(image)
    )
    ImageDecoder(64).decode_stream(io.BytesIO(content))
    assert sizes == [(100, 80)]


def test_predictor_respects_pillow_pixel_limit(run_directory, readable_paths, monkeypatch, tmp_path):
    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path))  # A cached file would not be decoded.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="configure_pillow"):
        Predictor(run_directory).predict(readable_paths[0])
    process.configure_pillow()
    assert len(Predictor(run_directory).predict(readable_paths[0])) == 1
