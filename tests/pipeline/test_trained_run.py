"""Prediction, export and the report, for a run whose class names need escaping."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
from PIL import Image, ImageOps

from sdm_fast import Predictor
from sdm_fast.cli import export, predict, score
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.pipeline.threshold import compute_conformal_threshold
from tests.review.browser import launch_chromium, open_page
from tests.support import capture_cli_error, make_image, make_training_flags, read_csv_rows, run_training

pytestmark = pytest.mark.xdist_group("using-a-run")
CLASSES = ["<b>x", "=1+1", "é;=2"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, isolated_cache):
    directory = tmp_path_factory.mktemp("run")
    flags = make_training_flags(directory, CLASSES)
    (directory / "pool/<i>bad.jpg").touch()
    (directory / "pool/odd/0.png").rename(directory / "pool/odd/<img src=x onerror=alert(1)>.png")
    run_training(*flags, "--steps", 60, "--ood-weight", 1, directory / "run")
    shutil.rmtree(directory / "labeled")
    return directory


def test_train_predictions_are_sorted_and_match_predictor(root):
    table = root / "run/predictions.csv"
    rows = read_csv_rows(table)
    direct = {row.path: row for row in Predictor(root / "run").predict(root / "pool")}
    scores = [float(row["inlier_score"]) for row in rows]
    assert list(rows[0]) == ["path", "label", "confidence", "inlier_score", "is_outlier", "group", "predicted_label"]
    assert len(rows) == 60
    assert scores == sorted(scores, reverse=True)
    assert scores == pytest.approx([direct[row["path"]].inlier_score for row in rows], abs=1e-5)
    assert {row["label"] for row in rows} == {"<b>x", "'=1+1", "é;=2"}
    assert '"é;=2"' in table.read_text()
    assert all(p.label == p.path.split("/")[-2] for p in direct.values() if "/odd/" not in p.path)
    assert [row["path"] for row in read_csv_rows(root / "run/skipped.csv")] == [str(root / "pool/<i>bad.jpg")]


def test_predictor_is_independent_of_batch_size(root):
    predictor = Predictor(root / "run")
    file = root / "test/odd/3.png"
    (alone,) = predictor.predict(file)
    (in_memory,) = predictor.predict(Image.open(file))
    many = predictor.predict([root / "test"] * 25)
    scores = [row.inlier_score for row in many if row.path == str(file)]
    assert len(many) == 1000
    assert [*scores, in_memory.inlier_score] == pytest.approx([alone.inlier_score] * 26, abs=1e-6)


def test_predict_writes_table_and_rejects_invalid_inputs(root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(root / "test/odd/3.png", "=cmd.png")
    (tmp_path / "bad.jpg").touch()
    predict.main([str(root / "run"), "=cmd.png", "bad.jpg", "--output", "out/p.csv"])
    assert [row["path"] for row in read_csv_rows(tmp_path / "out/p.csv")] == ["./=cmd.png"]
    assert "skipped 1 unreadable file" in capsys.readouterr().err
    assert "gone does not exist" in capture_cli_error(predict.main, capsys, root / "run", "gone")
    assert "no trained model" in capture_cli_error(predict.main, capsys, tmp_path, "=cmd.png")
    assert "overwrite an input" in capture_cli_error(
        predict.main, capsys, root / "run", "=cmd.png", "--output", "=cmd.png"
    )


@pytest.mark.parametrize(("count", "keep"), [(19, 0.95), (99, 0.95), (9, 0.9)])
def test_compute_conformal_threshold_reaches_target_recall(count, keep):
    generator = np.random.default_rng(0)
    thresholds = [compute_conformal_threshold(generator.random(count), keep) for _ in range(3000)]
    assert 1 - np.mean(thresholds) == pytest.approx(keep, abs=0.005)
    assert compute_conformal_threshold(generator.random(18), 0.95) is None


def test_export_matches_predictor_at_two_batch_sizes(root):
    export.main([str(root / "run")])
    session = onnxruntime.InferenceSession(root / "run/model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    expected = Predictor(root / "run").predict(root / "test")
    for rows in (expected[:1], expected):
        paths, labels, confidences, inlier_scores, is_outlier = zip(*rows)
        probabilities, scores, flags = session.run(None, {"images": ImageDecoder(16).decode_files(paths).pixels})
        assert tuple(classes[index] for index in probabilities.argmax(1)) == labels
        assert tuple(flags) == is_outlier
        np.testing.assert_allclose([probabilities.max(1), scores], [confidences, inlier_scores], atol=1e-5)


@pytest.mark.parametrize(("size", "orientation"), [((20, 17), 1), ((70, 45), 6), ((150, 333), 3)])
def test_decoder_matches_documented_preprocessing(tmp_path, size, orientation):
    manual = (Path(__file__).parents[2] / "docs/own-images.md").read_text()
    names = {"Image": Image, "ImageOps": ImageOps, "np": np}
    exec(manual.partition("```python")[2].partition("```")[0], names)

    exif = Image.Exif()
    exif[0x0112] = orientation
    make_image(0, np.random.default_rng(0), size).save(tmp_path / "a.png", exif=exif)
    actual = ImageDecoder(16).decode_files([str(tmp_path / "a.png")]).pixels[0]
    assert np.abs(names["preprocess"](tmp_path / "a.png", 16).astype(int) - actual).max() <= 2


def test_train_report_renders_in_browser(root):
    with launch_chromium() as browser, open_page(browser, (root / "run/report.html").as_uri()) as driver:
        driver.open_link("Overview")
        assert driver.page.locator("img.chart").count() == 5
        assert driver.find_broken_images() == []
        assert driver.page.locator("i, b, [onerror]").count() == 0
        text = driver.page.locator("body").inner_text()
    assert all(part in text for part in (*CLASSES, "<i>bad.jpg", "ROC", "Learning curves", "Least certain"))


def test_train_and_score_accept_local_timm_weights(training_flags, tmp_path):
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "w.safetensors")
    backbone = ["--arch", "timm/test_resnet", "--weights", tmp_path / "w.safetensors", "--image-size", 32]
    assert run_training(*training_flags, *backbone, "--steps", 2, tmp_path / "run")["accuracy"] > 0.9
    score.main([*map(str, [*training_flags[:4], *backbone, "--output", tmp_path / "scores.csv"])])
    rows = read_csv_rows(tmp_path / "scores.csv")
    assert all("/odd/" in row["path"] for row in rows[-15:])
    assert all(f"/{row['label']}/" in row["path"] for row in rows[:45])
    (tmp_path / "w.safetensors").unlink()
    assert Predictor(tmp_path / "run").predict(training_flags[5] / "bee/0.png")[0].label == "bee"
