"""The commands and the Python API on containers and collections, and the summary of their input."""

import base64
import functools
import io
import logging
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

from sdm_fast import InputError, Predictor, embed, fit
from sdm_fast.cli import predict, score, sort
from sdm_fast.data import listing, sources, summary
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.loading import decode_splits, list_sources
from sdm_fast.pipeline.dataset import EmbeddingInputs, ImageInputs, load_dataset
from sdm_fast.report.predictions import ImageFiles
from sdm_fast.report.thumbnails import create_thumbnails
from tests.data.containers import CONTAINER_NAMES, build_image_table, read_files, write_container
from tests.support import (
    assert_same_weights,
    call_main,
    format_flags,
    read_csv_rows,
    run_training,
    start_torchrun,
    write_class_directories,
)

pytestmark = pytest.mark.xdist_group("sources")
CLASSES = ["ant", "bee", "cat"]
SMALL_OPTIONS = {"arch": "small", "image_size": 16, "batch_size": 8, "steps": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def labeled(training_flags):
    return training_flags[1]


@pytest.fixture(scope="module")
def pool(training_flags):
    return training_flags[3]


@pytest.fixture(scope="module")
def run(tmp_path_factory, labeled, pool):
    directory = tmp_path_factory.mktemp("run")
    run_training("--labeled", labeled, "--unlabeled", pool, *format_flags(SMALL_OPTIONS), directory)
    return directory


def write_containers(directory, name, labeled, pool):
    return (
        write_container(directory / f"labeled-{name}", read_files(labeled), CLASSES[::-1]),
        write_container(directory / f"pool-{name}", read_files(pool)),
    )


def read_rows_by_content(table_path):
    return {sources.read_bytes(row.pop("path")): row for row in read_csv_rows(table_path)}


def run_score(labeled, pool, tiny_timm, output):
    call_main(score.main, "--labeled", labeled, "--unlabeled", pool, *format_flags(tiny_timm), "--output", output)
    return read_rows_by_content(output)


@pytest.fixture(scope="module")
def expected_scores(tmp_path_factory, labeled, pool, tiny_timm):
    return run_score(labeled, pool, tiny_timm, tmp_path_factory.mktemp("scores") / "scores.csv")


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_score_and_sort_on_containers_match_directories(tmp_path, labeled, pool, tiny_timm, expected_scores, name):
    rows = run_score(*write_containers(tmp_path, name, labeled, pool), tiny_timm, tmp_path / "scores.csv")
    assert rows == expected_scores
    assert "data:image/jpeg" in (tmp_path / "scores.report.html").read_text()
    call_main(sort.main, tmp_path / "scores.csv", tmp_path / "sorted")
    sorted_files = {content: path for path, content in read_files(tmp_path / "sorted") if path.endswith(".png")}
    assert sorted_files.keys() == rows.keys()
    for content, row in rows.items():
        assert sorted_files[content].startswith("_outlier/" if row["is_outlier"] == "True" else f"{row['label']}/")


@pytest.mark.parametrize("name", ["a.tar.gz", "a.parquet"])
def test_train_and_predict_on_containers_match_directories(tmp_path, labeled, pool, run, name):
    labeled_container, pool_container = write_containers(tmp_path, name, labeled, pool)
    flags = ["--labeled", labeled_container, "--unlabeled", pool_container, *format_flags(SMALL_OPTIONS)]
    run_training(*flags, tmp_path / "run")
    assert_same_weights(run, tmp_path / "run")
    for source, output in ((pool, "expected.csv"), (pool_container, "actual.csv")):
        call_main(predict.main, run, source, "--output", tmp_path / output)
    assert read_rows_by_content(tmp_path / "actual.csv") == read_rows_by_content(tmp_path / "expected.csv")


def test_fit_on_collections_matches_directories(tmp_path, labeled, pool, run):
    labeled_table = build_image_table(read_files(labeled), CLASSES[::-1])
    pool_frame = pandas.DataFrame({"image": [content for _, content in read_files(pool)]})
    predictor = fit(labeled_table, pool_frame, tmp_path, **SMALL_OPTIONS)
    assert_same_weights(run, tmp_path)
    paths = sorted(row["path"] for row in read_csv_rows(tmp_path / "predictions.csv"))
    assert paths == [f"<unlabeled>/{row:02}" for row in range(len(pool_frame))]
    np.testing.assert_array_equal(predictor.predict_proba(pool_frame), predictor.predict_proba(pool))


def test_predict_under_torchrun_reads_containers(tmp_path, pool, run):
    files = read_files(pool)
    shards = [write_container(tmp_path / name, files[index::4]) for index, name in enumerate(CONTAINER_NAMES)]
    assert start_torchrun("sdm_fast.predict", run, *shards, "--output", tmp_path / "a.csv").wait(200) == 0
    rows = read_csv_rows(tmp_path / "a.csv")
    expected = Predictor(run, use_cache=False).predict(shards)
    assert [row["path"] for row in rows] == [prediction.path for prediction in expected]
    actual_scores = [float(row["inlier_score"]) for row in rows]
    np.testing.assert_allclose(actual_scores, [prediction.inlier_score for prediction in expected], atol=1e-4)


def test_decode_splits_keeps_input_order_of_archive_in_a_mapping(tmp_path, labeled, pool):
    archive = write_container(tmp_path / "a.tar.gz", read_files(labeled))
    actual, expected = (
        decode_splits(list_sources({name: root / name for name in CLASSES}, [root]), ImageDecoder(16), None, seed=0)
        for root in (archive, labeled)
    )
    assert actual.fingerprint == expected.fingerprint
    assert actual.pool.paths.tolist() == listing.find_images(archive)
    np.testing.assert_array_equal(actual.labeled.get_pixels(), expected.labeled.get_pixels())


@pytest.mark.parametrize("label", ["", None, np.ma.masked, float("nan"), -1])
def test_decode_splits_leaves_out_pairs_with_missing_label(label, caplog):
    images = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    listings = list_sources(list(zip(images, ["a", label, "b"])), images[3:])
    splits = decode_splits(listings, ImageDecoder(8), None, seed=0)
    assert splits.classes == ["a", "b"] and "left out 1 image" in caplog.text
    np.testing.assert_array_equal(splits.labeled.get_pixels(), images[[0, 2]])


def test_create_thumbnails_keeps_order_and_aspect_ratio(tmp_path):
    files = read_files(write_class_directories(tmp_path / "images", "ab", 2, size=(60, 20)))
    paths = listing.find_images(write_container(tmp_path / "a.tar.gz", [*files, ("z.png", b"text")]))
    actual, expected = (
        create_thumbnails(ImageFiles(np.array(group, object), ImageDecoder(16)), [3, 0, 4, 3], total_count=4)
        for group in (paths, [*listing.find_images(tmp_path / "images"), "missing.png"])
    )
    assert actual == expected and actual[2] is None and actual[0] == actual[3] != actual[1]
    assert Image.open(io.BytesIO(base64.b64decode(actual[0].partition(",")[2]))).size == (60, 20)


@pytest.mark.parametrize("name", [None, "a.zip", "a.parquet"])
@pytest.mark.parametrize("function_name", ["predict_proba", "uncached predict_proba", "embed"])
def test_array_output_cannot_shift_unseen_after_unreadable_file(tmp_path, run, tiny_timm, name, function_name):
    source = write_class_directories(tmp_path / "images", "a", 4)
    (source / "a/1.png").write_text("not an image")
    if name:
        source = write_container(tmp_path / name, read_files(source))
    function = functools.partial(embed, **tiny_timm)
    if function_name != "embed":
        function = Predictor(run, use_cache=function_name == "predict_proba").predict_proba
    with pytest.raises(InputError, match=r"1\.png cannot be read.*return_paths=True"):
        function(source)
    rows, paths = function(source, return_paths=True)
    assert [Path(path).name for path in paths] == ["0.png", "2.png", "3.png"]
    np.testing.assert_allclose(rows, function(paths), atol=1e-5)
    np.testing.assert_allclose(rows, function(source, skip_unreadable=True), atol=1e-5)


def test_predictor_is_outlier_is_none_without_threshold(run, pool):
    predictor = Predictor(run)
    assert {type(row.is_outlier) for row in predictor.predict(pool)} == {bool}
    predictor.threshold = None
    assert {row.is_outlier for row in predictor.predict(pool)} == {None}


def test_score_logs_summary_before_loading_backbone(tmp_path, capsys):
    labeled = write_class_directories(tmp_path / "labeled", ["cat", "dog", "_outlier"], 2)
    pool = write_class_directories(tmp_path / "pool", "a", 3)
    for name in ("a/clip.mp4", "a/clip2.MP4", "notes.txt", "backup.zip"):
        (pool / name).write_text("text")
    (tmp_path / "weights.pth").write_text("not weights")
    flags = ["--arch", "timm/test_resnet", "--weights", tmp_path / "weights.pth", "--output", tmp_path / "scores.csv"]
    with pytest.raises(SystemExit):
        call_main(score.main, "--labeled", labeled, "--unlabeled", pool, *flags)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "labeled: 6 images, 2 of them _outlier, in 2 classes: cat (2), dog (2)"
    assert lines[1].startswith("pool: 3 images in ")
    assert lines[2].startswith("left out 3 non-image files (2 .mp4, 1 .txt), such as ")
    assert lines[3].startswith("left out 1 archive or Parquet file")
    assert lines[-1].startswith("error: ") and "weights.pth" in lines[-1]


def test_load_dataset_logs_label_findings_and_embeddings(tmp_path, pool, caplog):
    caplog.set_level(logging.INFO, "sdm_fast")
    (tmp_path / "a.csv").write_text(f"path,label\n{pool}/ant/0.png,ant\n{pool}/bee/0.png,bee\n{pool}/cat/0.png,\n")
    load_dataset(ImageInputs(pool, [tmp_path / "a.csv"]))
    assert "ant (1), bee (1)" in caplog.text and re.search("left out 1 row", caplog.text)
    np.save(tmp_path / "x.npy", np.ones((3, 2)))
    np.save(tmp_path / "y.npy", np.array(["a", "", "a"]))
    load_dataset(EmbeddingInputs(tmp_path / "x.npy", tmp_path / "x.npy", tmp_path / "y.npy"))
    assert "labeled: 2 rows in 1 class: a (2)" in caplog.text and "pool: 3 rows" in caplog.text


@pytest.mark.parametrize("class_count", [1, 3, 30, 5000])
@pytest.mark.parametrize("name_length", [1, 1000])
def test_summary_fits_a_screen_for_any_class_count(class_count, name_length):
    names = [f"{'x' * name_length}\n{index}" for index in range(class_count)]
    lines = [
        summary.format_labels("labeled", [*names, *names[:1] * 8]),
        *summary.format_ignored_files({f"{name}.{name}": listing.NOT_AN_IMAGE_REASON for name in names}),
        *summary.limit_findings(names),
    ]
    assert "(9)" in lines[0] and f"{class_count:,} class" in lines[0]
    assert all(line.isprintable() for line in lines)
    assert sum(-(-len(line) // 100) for line in lines) <= 24
