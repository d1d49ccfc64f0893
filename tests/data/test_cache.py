"""Test that the cache is keyed by file content, is append-only, and recovers from corruption."""

import errno
import mmap
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdm_fast import InputError
from sdm_fast.cli import cache as cache_command
from sdm_fast.data import reading
from sdm_fast.data.cache import eviction, file_index, row_store
from sdm_fast.data.cache.file_index import MIN_TRUSTED_AGE_SECONDS, scan_files
from sdm_fast.data.cache.paths import get_store_directory
from sdm_fast.data.cache.pixels import load_cached_images
from sdm_fast.data.cache.row_store import RowStore
from sdm_fast.data.datasets import ImageDataset
from sdm_fast.data.decoding import Format3Decoder, ImageDecoder, LegacyDecoder, files
from sdm_fast.data.listing import find_images
from sdm_fast.data.loading import list_unlabeled_files
from sdm_fast.data.sources import directory as directory_source
from sdm_fast.models import build_backbone
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.pipeline.feature_cache import extract_file_features, extract_pixel_features
from sdm_fast.pipeline.features import extract_features
from sdm_fast.utils import parallel
from tests.support import load_images, snapshot_directory, write_class_directories

DECODER = ImageDecoder(16)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(file_index, "MIN_TRUSTED_AGE_SECONDS", 0)
    return write_class_directories(tmp_path / "images", "a", 3)


@pytest.fixture
def backbone():
    return InferenceBackbone(build_backbone("small", 3, 16), torch.float32)


def extract_directory_features(backbone, directory):
    return extract_file_features(backbone, scan_files(find_images(directory)), DECODER)


def record_opened_paths(monkeypatch):
    paths = set()
    open_file = files.open_image_file
    monkeypatch.setattr(files, "open_image_file", lambda path: paths.add(path) or open_file(path))
    return paths


def freeze_timestamps(monkeypatch, timestamp_ns):
    """Report the same inode and timestamps for every file, as a coarse clock or a FUSE file system does."""

    def get_stat(path):
        stat = os.stat(path)  # noqa: PTH116
        fields = {"st_ino": 0, "st_mtime_ns": timestamp_ns, "st_ctime_ns": timestamp_ns}
        return SimpleNamespace(st_size=stat.st_size, st_mode=stat.st_mode, **fields)

    monkeypatch.setattr(directory_source, "os", SimpleNamespace(stat=get_stat, path=os.path, scandir=os.scandir))


def record_batch_sizes(monkeypatch, backbone):
    """Return a list to which the size of each batch that ``backbone`` processes is appended."""
    batch_sizes = []
    preprocess_pixels = backbone.preprocess_pixels
    monkeypatch.setattr(
        backbone, "preprocess_pixels", lambda pixels: batch_sizes.append(len(pixels)) or preprocess_pixels(pixels)
    )
    return batch_sizes


def test_cache_reads_only_new_or_modified_files_and_is_append_only(root, backbone, monkeypatch):
    changed = root / "a/1.bmp"
    Image.new("RGB", (8, 8), "red").save(changed)
    load_images(root, DECODER)
    extract_directory_features(backbone, root)
    before = snapshot_directory(get_store_directory())

    original_stat = changed.stat()
    Image.new("RGB", (8, 8), "blue").save(changed)
    os.utime(changed, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    (root / "a/0.png").unlink()
    write_class_directories(root, "b", 1, seed=5)
    opened = record_opened_paths(monkeypatch)
    images, _ = load_images(root, DECODER)
    features = extract_directory_features(backbone, root).features
    assert opened == {str(changed), str(root / "b/0.png")}

    after = snapshot_directory(get_store_directory())
    assert after.keys() == before.keys()
    assert all(after[name].startswith(content) for name, content in before.items())
    assert isinstance(images.store, np.memmap)
    np.testing.assert_array_equal(images.get_pixels(), DECODER.decode_files(images.paths).pixels)
    np.testing.assert_allclose(features, backbone.embed_batches([images.get_pixels()]), atol=1e-5)


def test_feature_cache_reuses_moved_and_duplicate_files_and_stores_no_pixels(root, backbone, monkeypatch):
    first = extract_directory_features(backbone, root)
    batch_sizes = record_batch_sizes(monkeypatch, backbone)
    moved = root.rename(root.with_name("moved"))
    write_class_directories(moved, "b", 2, seed=5)
    shutil.copy(moved / "b/0.png", moved / "b/copy.png")
    (moved / "a/00.png").write_text("no image")
    (moved / "a/01.png").write_text("no image")
    (moved / "a/02.png").symlink_to("nowhere")
    second = extract_directory_features(backbone, moved)
    assert sum(batch_sizes) == 2
    assert second.skipped.keys() == {str(moved / f"a/0{number}.png") for number in range(3)}
    np.testing.assert_array_equal(second.features[:3], first.features)
    assert not list(get_store_directory().glob("pixels-*"))

    # Images from the pixel cache use the same feature cache entries.
    images, _ = load_images(moved, DECODER)
    np.testing.assert_array_equal(extract_pixel_features(backbone, images, DECODER), second.features)
    assert sum(batch_sizes) == 2


def test_scan_files_distinguishes_files_with_identical_stat_results(root, monkeypatch):
    for name, color in (("red", (255, 0, 0)), ("blue", (0, 0, 255))):
        (root / name).mkdir()
        Image.new("RGB", (8, 8), color).save(root / name / "0.bmp")
    freeze_timestamps(monkeypatch, 0)
    assert len(set(scan_files([str(root / "red/0.bmp"), str(root / "blue/0.bmp")]).digests)) == 2


def load_cached_rows(kind, index, backbone):
    """Return the paths, the cached rows, the rows that a fresh decoding gives, and the skipped files."""
    if kind == "pixels":
        images, skipped = load_cached_images(index, DECODER)
        paths = images.paths.tolist()
        return paths, images.get_pixels(), DECODER.decode_files(paths).pixels, skipped
    features, paths, skipped, _ = extract_file_features(backbone, index, DECODER)
    return paths, features, backbone.embed_batches([DECODER.decode_files(paths).pixels]), skipped


@pytest.mark.parametrize("kind", ["pixels", "features"])
@pytest.mark.parametrize("change", ["overwritten", "truncated", "deleted"])
def test_cache_stores_nothing_under_digest_of_file_that_changed_after_hashing(root, backbone, kind, change):
    changed, duplicate = root / "a/0.png", shutil.copy(root / "a/0.png", root / "a/duplicate.png")
    index = scan_files(find_images(root))
    changed.unlink()
    if change == "overwritten":
        Image.new("RGB", (16, 16), "blue").save(changed)
    elif change == "truncated":
        changed.write_bytes(duplicate.read_bytes()[:100])
    for attempt_index in (index, None):
        paths, actual, expected, skipped = load_cached_rows(kind, attempt_index or scan_files(index.paths), backbone)
        assert list(skipped) == ([] if change == "overwritten" else [str(changed)])
        assert str(duplicate) in paths
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_cache_skips_file_that_never_stops_changing(root, monkeypatch):
    changing_path = root / "a/0.png"
    open_file = files.open_image_file

    def modify_and_open(path):
        with changing_path.open("ab") as file:
            file.write(b"\0")
        return open_file(path)

    monkeypatch.setattr(files, "open_image_file", modify_and_open)
    images, skipped = load_images(root, DECODER)
    assert skipped == {str(changing_path): reading.CHANGED_FILE_REASON}
    assert row_store.list_stores()[-1].count_rows() == len(images) == 2


@pytest.mark.parametrize(("age_seconds", "is_trusted"), [(0, False), (30, False), (-30, False), (90, True)])
def test_scan_files_rehashes_file_with_recent_timestamp(root, monkeypatch, age_seconds, is_trusted):
    monkeypatch.setattr(file_index, "MIN_TRUSTED_AGE_SECONDS", MIN_TRUSTED_AGE_SECONDS)
    path = root / "a.bmp"
    Image.new("RGB", (8, 8), "red").save(path)
    freeze_timestamps(monkeypatch, time.time_ns() - age_seconds * 10**9)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        first_digests = scan_files([str(path)]).digests
        content[-1] ^= 0xFF
        assert (scan_files([str(path)]).digests == first_digests).all() == is_trusted


def test_row_store_appends_correctly_when_stat_is_stale(monkeypatch):
    """An NFS client answers ``stat`` from its attribute cache, which lacks the rows of other machines."""
    store = RowStore("test", (3,), np.float32)
    keys = np.arange(6, dtype=np.uint64)
    store.append(keys[:2], make_rows(keys[:2]))
    stale_results = {str(path): path.stat() for path in (store.rows_file, store.index_file)}
    store.append(keys[2:4], make_rows(keys[2:4]))
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: stale_results.get(str(path)) or stat(path, **options))
    assert store.rows_file.stat().st_size == 2 * store.row_bytes
    store.append(keys[4:], make_rows(keys[4:]))
    assert store.contains(keys).all()
    np.testing.assert_array_equal(store.gather(keys), make_rows(keys))


@pytest.mark.parametrize("job", ["pixels", "features"])
def test_eviction_removes_pixels_of_one_deleted_photo_among_many(root, backbone, monkeypatch, job):
    images, _ = load_images(write_class_directories(root, "b", 20, seed=5), DECODER)
    deleted_pixels = images.get_pixels(0).tobytes()
    Path(images.paths[0]).unlink()
    (store_file,) = get_store_directory().glob("pixels-*.rows")
    start_time = time.time()
    monkeypatch.setattr(time, "time", lambda: start_time + (row_store.EXPIRY_DAYS - 1) * 24 * 3600)
    load_images(root, DECODER)
    assert deleted_pixels in store_file.read_bytes()

    monkeypatch.setattr(time, "time", lambda: start_time + row_store.EXPIRY_DAYS * 24 * 3600)
    if job == "pixels":
        load_images(root, DECODER)
    else:
        extract_features(backbone, [list_unlabeled_files(root)], DECODER)
    assert deleted_pixels not in store_file.read_bytes()
    assert store_file.stat().st_size == images[1:].nbytes


def test_extract_features_rejects_conflicting_bit_depths_across_sets(tmp_path, backbone):
    Image.fromarray(np.full((16, 16), 200, np.float32)).save(tmp_path / "float.tif")
    Image.fromarray(np.full((16, 16), 16000, np.uint16)).save(tmp_path / "14-bit.png")
    listings = [list_unlabeled_files(tmp_path / name) for name in ("float.tif", "14-bit.png")]
    for listing in listings:
        extract_features(backbone, [listing], DECODER)  # The conflict must also be found from cached records.
    with pytest.raises(InputError, match=r"float\.tif.*14-bit\.png"):
        extract_features(backbone, listings, DECODER)


def test_feature_cache_depends_on_every_backbone_tensor():
    network = build_backbone("small", 3, 16)
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    images = ImageDataset.from_array(pixels, labels=[0] * 4)

    def compute_features():
        return extract_pixel_features(InferenceBackbone(network, torch.float32), images, DECODER)

    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            before = compute_features()
            tensor.add_(0.01)
            assert not np.array_equal(compute_features(), before)


def test_feature_cache_retains_finished_rows_after_interrupt(root, backbone, monkeypatch):
    monkeypatch.setattr("sdm_fast.pipeline.feature_stream.get_inference_batch_size", lambda _: 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    write_class_directories(root, "b", 20, seed=5)
    batch_sizes = record_batch_sizes(monkeypatch, backbone)

    def raise_interrupt(*_):
        if len(batch_sizes) == 20:
            raise KeyboardInterrupt

    with backbone.register_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        extract_directory_features(backbone, root)
    batch_sizes.clear()
    assert len(extract_directory_features(backbone, root).features) == 23
    assert sum(batch_sizes) == 23 - 16


@pytest.mark.parametrize("successful_opens", [0, 1], ids=["while scanning", "while decoding"])
def test_cache_retries_files_after_transient_io_error(root, monkeypatch, successful_opens):
    flaky_path = str(root / "a/1.png")
    attempts = []
    open_file = files.open_image_file

    def open_or_fail(path):
        attempts.append(path)
        if path == flaky_path and attempts.count(flaky_path) > successful_opens:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return open_file(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "open_image_file", open_or_fail)
        assert list(load_images(root, DECODER)[1]) == [flaky_path]
    assert load_images(root, DECODER)[1] == {}


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-20],
    "zeros": lambda content: content[:20] + bytes(30) + content[50:],
    "ones": lambda content: content[:20] + b"\xff" * 30 + content[50:],
    "shifted": lambda content: b" " + content,
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
@pytest.mark.parametrize("store", ["pixels", "features", "files"])
@pytest.mark.parametrize("suffix", ["rows", "index"])
def test_cache_recomputes_corrupt_rows(root, backbone, caplog, store, suffix, corrupt):
    expected_pixels = load_images(root, DECODER)[0].get_pixels()
    expected_features = extract_directory_features(backbone, root).features
    (file,) = get_store_directory().glob(f"{store}-*.{suffix}")
    file.write_bytes(corrupt(file.read_bytes()))
    np.testing.assert_array_equal(load_images(root, DECODER)[0].get_pixels(), expected_pixels)
    # A recomputed row may be in a different batch, which changes its rounding.
    np.testing.assert_allclose(extract_directory_features(backbone, root).features, expected_features, atol=1e-6)
    if suffix == "rows" and corrupt is CORRUPTIONS["zeros"]:
        assert f"{file} is corrupt" in caplog.text


def make_rows(keys):
    return np.outer(keys, [1, 2, 3]).astype(np.float32)


@given(
    actions=st.lists(
        st.tuples(st.sampled_from(["use", "use", "wait", "compact", "truncate", "flip"]), st.integers(0, 2**16)),
        max_size=20,
    )
)
def test_row_store_returns_correct_rows_after_any_operation_sequence(actions):
    eviction.clear_cache()
    store = RowStore("test", (3,), np.float32)
    with pytest.MonkeyPatch.context() as patch:
        for action, number in actions:
            file = (store.rows_file, store.index_file)[number % 2]
            content = bytearray(file.read_bytes()) if file.exists() else None
            if action == "use":
                keys = np.random.default_rng(number).integers(20, size=6).astype(np.uint64)
                missing = keys[~store.contains(keys)]
                store.append(missing, make_rows(missing))
                np.testing.assert_array_equal(store.gather(keys), make_rows(keys))
            elif action == "wait":
                patch.setattr(row_store, "get_epoch_day", lambda day=row_store.get_epoch_day() + number % 40: day)  # noqa: B008
            elif action == "compact":
                store.compact()
            elif action == "truncate" and content:
                file.write_bytes(content[: number % len(content)])
            elif action == "flip" and content:
                content[number % len(content)] ^= 0x10
                file.write_bytes(content)


def test_eviction_removes_expired_rows_and_cache_command_lists_the_rest(root, monkeypatch, capsys):
    load_images(write_class_directories(root, "b", 5, seed=5), DECODER)
    load_images(root, ImageDecoder(8))
    old_file = get_store_directory() / "left-by-0.2.0.u8"
    old_file.touch()
    os.utime(old_file, (0, 0))

    future_time = time.time() + (row_store.EXPIRY_DAYS + 1) * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: future_time)
    in_use, _ = load_images(root / "a", DECODER)
    expected = in_use.get_pixels()
    eviction.evict_expired_daily()
    (store_file,) = get_store_directory().glob("pixels-*.rows")
    assert store_file.stat().st_size == expected.nbytes
    assert not old_file.exists()
    np.testing.assert_array_equal(in_use.get_pixels(), expected)

    opened = record_opened_paths(monkeypatch)
    np.testing.assert_array_equal(load_images(root / "a", DECODER)[0].get_pixels(), expected)
    assert not opened
    cache_command.main([])
    assert any("pixels-16px" in line and "3 images, used today" in line for line in capsys.readouterr().out.split("\n"))


def test_cache_checks_free_space_and_can_be_cleared(root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="free space"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
        load_images(root, DECODER)
    images, _ = load_images(root, DECODER)
    cache_command.main(["--clear"])
    assert not list(get_store_directory().iterdir())
    np.testing.assert_array_equal(images.get_pixels(), DECODER.decode_files(images.paths).pixels)


def test_pixel_cache_reports_being_cleared_during_loading(root, monkeypatch):
    decode_requests = reading.decode_requests
    monkeypatch.setattr(reading, "decode_requests", lambda *args: eviction.clear_cache() or decode_requests(*args))
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 1)
    with pytest.raises(InputError, match="was cleared during this command"):
        load_images(root, DECODER)


def test_cache_works_when_warm_and_read_only(root, backbone, monkeypatch):
    expected = extract_directory_features(backbone, root).features
    open_path = Path.open

    def raise_read_only_error(*_):  # File permissions would not apply to the root user.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_read_only(path, mode="r", **options):
        return open_path(path, mode, **options) if mode in ("r", "rb") else raise_read_only_error()

    monkeypatch.setattr(row_store.FileLock, "acquire", raise_read_only_error)
    monkeypatch.setattr(Path, "open", open_read_only)
    monkeypatch.setattr(row_store, "get_epoch_day", lambda: 10**6)
    np.testing.assert_array_equal(extract_directory_features(backbone, root).features, expected)
    eviction.evict_expired_daily()


def test_pixel_cache_from_worker_processes_matches_serial_decoding(root, monkeypatch):
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)
    write_class_directories(root, "bc", 260, size=(8, 8))
    (root / "b/77.png").write_text("no image")
    images, skipped = load_images(root, DECODER)
    assert list(skipped) == [str(root / "b/77.png")]
    np.testing.assert_array_equal(images.get_pixels(), DECODER.decode_files(images.paths).pixels)


def test_get_store_name_separates_decoders_and_excludes_rows_of_earlier_versions():
    legacy = LegacyDecoder(16, 16, "center_crop")
    decoders = [
        *(ImageDecoder(16, 12, resize_mode) for resize_mode in ("whole_frame", "center_crop")),
        Format3Decoder(16, 12, "center_crop"),
        legacy,
        legacy.get_training_decoder(),
    ]
    names = {file_index.get_store_name("features", decoder, ("network", 1)) for decoder in decoders}
    assert len(names) == len(decoders)
    assert "features-16px-271fd4edee0f4130" not in names  # the name in version 0.3.0
