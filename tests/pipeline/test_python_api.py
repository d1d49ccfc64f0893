"""`embed`, `fit` and `Predictor` on images in every form, and the model that `score --save` writes."""

import json
import logging

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from sdm_fast import InputError, OpenSetClassifier, Predictor, embed, fit
from sdm_fast.cli import evaluate, export, predict, score
from sdm_fast.data import listing
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.labels.directories import read_directory_labels
from tests.support import (
    assert_same_weights,
    call_main,
    capture_cli_error,
    format_flags,
    read_csv_rows,
    run_training,
    snapshot_directory,
)

pytestmark = pytest.mark.xdist_group("from-python")
SMALL_OPTIONS = {"arch": "small", "image_size": 16, "batch_size": 8, "steps": 12, "device": "cpu"}


@pytest.fixture(scope="module")
def directories(training_flags):
    return {"labeled": training_flags[1], "unlabeled": training_flags[3], "test": training_flags[5]}


def load_arrays(paths):
    return np.stack([np.asarray(Image.open(path)) for path in paths])


INPUT_FORMS = {
    "paths": lambda root, paths: paths,
    "array of paths": lambda root, paths: np.array(paths),
    "Pillow": lambda root, paths: [Image.open(path) for path in paths],
    "generator": lambda root, paths: (Image.open(path) for path in paths),
    "bytes": lambda root, paths: [(root / path).read_bytes() for path in paths],
    "arrays": lambda root, paths: list(load_arrays(paths)),
    "one array": lambda root, paths: load_arrays(paths),
    "tensor, channels first": lambda root, paths: torch.from_numpy(load_arrays(paths)).permute(0, 3, 1, 2),
    "Dataset": lambda root, paths: ImageFolder(root),
    "mixed": lambda root, paths: [paths[0], Image.open(paths[1]), *load_arrays(paths[2:])],
}


@pytest.mark.parametrize("form", INPUT_FORMS.values(), ids=INPUT_FORMS)
def test_embed_gives_same_features_for_every_input_form(directories, tiny_timm, form):
    expected, paths = embed(directories["test"], return_paths=True, precision="fp32", **tiny_timm)
    assert paths == listing.find_images(directories["test"])
    features = embed(form(directories["test"], paths), precision="fp32", **tiny_timm)
    np.testing.assert_allclose(features, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "count"), [((9, 7), 1), ((9, 7, 1), 1), ((9, 7, 3), 1), ((9, 7, 4), 1), ((5, 9, 7), 5), ((0, 9, 7, 3), 0)]
)
def test_embed_distinguishes_image_from_stack_by_shape(tiny_timm, shape, count):
    assert len(embed(np.zeros(shape, np.uint8), **tiny_timm)) == count


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [
        (np.zeros((9, 7, 3)), "must be uint8"),
        (np.zeros((3, 9, 7), np.uint8), "height, width, channels"),
        ([np.zeros((9, 7), np.uint8), b"no image"], "image 1 cannot be read"),
        ([None], "NoneType is not a path"),
        (3, "neither an image nor a collection"),
        (["nowhere.jpg"], "does not exist"),
        ([__file__], "skip_unreadable=True"),
    ],
)
def test_embed_rejects_invalid_images(tiny_timm, images, expected_message):
    with pytest.raises(InputError, match=expected_message):
        embed(images, **tiny_timm)


def load_arrays_by_class(root):
    return {directory.name: load_arrays(listing.find_images(directory)) for directory in sorted(root.iterdir())}


def list_label_pairs(root):
    return list(read_directory_labels(root).labels_by_path.items())


@pytest.mark.parametrize("form", [str, load_arrays_by_class, list_label_pairs, ImageFolder])
def test_fit_matches_train_command_and_resumes(training_flags, directories, tmp_path, form, caplog):
    caplog.set_level(logging.INFO, "sdm_fast")
    metrics = run_training(*training_flags, tmp_path / "command")
    pool = directories["unlabeled"] if form is str else load_arrays(listing.find_images(directories["unlabeled"]))
    for _ in ("trained", "finished"):
        predictor = fit(
            form(directories["labeled"]), pool, tmp_path / "fit", test=form(directories["test"]), **SMALL_OPTIONS
        )
    assert "is finished" in caplog.text
    assert_same_weights(tmp_path / "command", tmp_path / "fit")
    assert json.loads((tmp_path / "fit/metrics.json").read_text())["auroc"] == metrics["auroc"]
    assert predictor.classes == ["ant", "bee", "cat"]
    if form is not str:
        assert sorted(int(row["path"]) for row in read_csv_rows(tmp_path / "fit/predictions.csv")) == list(range(60))


@pytest.mark.parametrize(
    ("labeled", "expected_message"),
    [
        ([np.zeros((9, 7), np.uint8)], "pairs of image and label"),
        ([(np.zeros((9, 7), np.uint8), -1)], "pass such images as unlabeled"),
        ({"cat": []}, "no image of the class 'cat'"),
        ({"cat": np.zeros((9, 7), np.uint8)}, "one class only"),
    ],
)
def test_fit_rejects_invalid_labels(directories, tmp_path, labeled, expected_message):
    with pytest.raises(InputError, match=expected_message):
        fit(labeled, directories["unlabeled"], tmp_path, **SMALL_OPTIONS)


@pytest.fixture(scope="module")
def score_directory(tmp_path_factory, training_flags, tiny_timm):
    """Return a directory with scores.csv and the saved run."""
    root = tmp_path_factory.mktemp("scored")
    outputs = ["--output", root / "scores.csv", "--save", root / "run"]
    call_main(score.main, *training_flags[:4], *format_flags(tiny_timm), *outputs)
    return root


def test_predict_with_saved_model_matches_score_table(score_directory, directories, tmp_path):
    call_main(predict.main, score_directory / "run", directories["unlabeled"], "--output", tmp_path / "again.csv")
    table = {row["path"]: row for row in read_csv_rows(score_directory / "scores.csv")}
    again = read_csv_rows(tmp_path / "again.csv")
    assert len(again) == len(table) == 60
    for row in again:
        assert list(row) == ["path", "label", "confidence", "inlier_score", "is_outlier", "predicted_label"]
        assert (row["label"], row["is_outlier"]) == (table[row["path"]]["label"], table[row["path"]]["is_outlier"])
        assert "/odd/" not in row["path"] or row["is_outlier"] == "True"
    metrics = json.loads((score_directory / "run/metrics.json").read_text())
    assert metrics | {"base_folder": "."} == json.loads((score_directory / "scores.summary.json").read_text())


def test_open_set_classifier_on_embeddings_matches_score(score_directory, directories, tiny_timm):
    labels_by_path = read_directory_labels(directories["labeled"]).labels_by_path
    pool, paths = embed(directories["unlabeled"], return_paths=True, **tiny_timm)
    features = np.concatenate([embed(list(labels_by_path), **tiny_timm), pool])
    model = OpenSetClassifier().fit(features, [*labels_by_path.values(), *[None] * len(pool)])
    table = {row["path"]: row["label"] for row in read_csv_rows(score_directory / "scores.csv")}
    assert all(label == table[path] for label, path in zip(model.predict(pool), paths) if "/odd/" not in path)


@pytest.mark.slow  # tests/runs/test_backbone.py exports the same kind of model.
def test_export_of_saved_model_matches_predict_proba(score_directory, directories, tmp_path):
    predictor = Predictor(score_directory / "run", precision="fp32")
    rows = predictor.predict(directories["test"])
    probabilities = predictor.predict_proba(directories["test"])
    assert [predictor.classes[index] for index in probabilities.argmax(1)] == [row.label for row in rows]

    call_main(export.main, score_directory / "run", "--output", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels = ImageDecoder(32).decode_files([row.path for row in rows]).pixels
    exported_probabilities, scores, flags = session.run(None, {"images": pixels})
    np.testing.assert_allclose(exported_probabilities, probabilities, atol=1e-3)
    np.testing.assert_allclose(scores, [row.inlier_score for row in rows], atol=1e-3)
    assert flags.tolist() == [row.is_outlier for row in rows]


def test_score_save_never_overwrites_trained_run(training_flags, tiny_timm, tmp_path, capsys, score_directory):
    run_training(*training_flags, tmp_path / "run")
    before = snapshot_directory(tmp_path)
    outputs = ["--output", tmp_path / "scores.csv", "--save", tmp_path / "run"]
    assert "contains a trained run" in capture_cli_error(
        score.main, capsys, *training_flags[:4], *format_flags(tiny_timm), *outputs
    )
    assert snapshot_directory(tmp_path) == before
    assert "no test set" in capture_cli_error(evaluate.main, capsys, score_directory / "run")
