"""The worker processes of a job on a GPU, and the blocks that they decode into. None of this needs a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from sdm_fast import InputError
from sdm_fast.data import packed_frames, reader_pool, reading, sources
from sdm_fast.data.decoding import ImageDecoder, preprocess
from tests.support import REPOSITORY_ROOT

UNGUARDED_SCRIPT = """
import os
from sdm_fast.data import packed_frames, reader_pool
print("started", flush=True)
del os.fork
with reader_pool.acquire_pool(1) as pool:
    pool.call(packed_frames.build_resampling_table, 8, 4)
    print(pool.call(eval, "'torch' in __import__('sys').modules"), flush=True)
    os._exit(0)
"""


@pytest.fixture
def pool():
    with reader_pool.acquire_pool(1) as pool:
        yield pool


def resample_columns(frame, table):
    starts, *weights = table.rows
    taps = (frame.take(starts + tap, 1, mode="clip") * weight[:, None] for tap, weight in enumerate(weights))
    return ((sum(taps) + 2 ** (table.precision - 1)) >> table.precision).clip(0, 255)


@given(st.integers(1, 3584), st.sampled_from([8, 32, 154, 224, 384]))
@example(1, 224)
@example(224, 224)
@example(448, 224)
def test_build_resampling_table_matches_cpu_resize(width, size):
    frame = np.random.default_rng(width).integers(256, size=(size, width, 3), dtype=np.uint8)
    table = packed_frames.build_resampling_table(width, size)
    np.testing.assert_array_equal(resample_columns(frame, table), preprocess.resize_to_square(frame, size))


def test_decode_into_block_reports_errors_like_decode_requests(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The worker may have been started in another directory.
    paths = [f"{index}.png" for index in range(5)]
    frames = np.random.default_rng(0).integers(256, size=(5, 10, 12, 3), dtype=np.uint8)
    for path, frame in zip(paths, frames):
        Image.fromarray(frame).save(path)
    (tmp_path / paths[1]).write_bytes(b"not an image")
    digests = dict(enumerate(map(sources.compute_digest, paths)))
    digests[2] += 1
    (tmp_path / paths[4]).unlink()
    requests = [reading.ReadRequest(index, path) for index, path in enumerate(paths)]
    decoder = ImageDecoder(8)
    expected = reading.decode_requests(requests, decoder, digests)
    expected_block = packed_frames.pack_frames([frames[0], frames[3]], decoder.size)

    (worker,) = pool.workers
    for buffer_slice in (slice(4096, None), slice(0, 16)):
        chunk = pool.call(packed_frames.decode_into_block, requests, decoder, digests, buffer_slice, True)
        assert chunk[2:] == expected[1:]
        assert (chunk.oversized_block is None) == (buffer_slice.stop is None)
        block = worker.shared_buffer[buffer_slice] if chunk.oversized_block is None else bytes(chunk.oversized_block)
        assert chunk.byte_count == len(expected_block)
        assert frames[0].tobytes() in block
        assert frames[3].tobytes() in block


def test_worker_follows_pillow_pixel_limit_of_parent(pool, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1234)
    assert pool.call(eval, "__import__('PIL.Image').Image.MAX_IMAGE_PIXELS") == 1234


def test_worker_survives_output_and_exceptions(pool):
    assert pool.call(os.write, 1, b"noise") == 5
    with pytest.raises(ValueError, match="invalid literal"):
        pool.call(int, "x")
    assert pool.call(int, "7") == 7


def test_acquire_pool_reuses_idle_workers_and_replaces_dead_ones():
    with reader_pool.acquire_pool(1) as pool:
        first_pid = pool.call(os.getpid)
    with pytest.raises(InputError, match="exit status 3"), reader_pool.acquire_pool(1) as pool:
        assert pool.call(os.getpid) == first_pid
        pool.call(os._exit, 3)
    with reader_pool.acquire_pool(1) as pool:
        assert pool.call(os.getpid) != first_pid
    reader_pool.stop_idle_pools()
    assert not pool.workers[0].is_alive()


def test_worker_imports_neither_script_nor_torch_and_exits_with_parent(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(UNGUARDED_SCRIPT, "utf-8")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    # The worker inherits standard error, so this returns only once the worker has exited too.
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=120)
    assert (process.stdout.split(), process.stderr) == (["started", "False"], "")
