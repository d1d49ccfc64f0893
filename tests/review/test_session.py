"""`ReviewSession`, on a tiny backbone."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

from sdm_fast import InputError, Predictor, ReviewSession, embed
from sdm_fast.cli import predict, score
from sdm_fast.review.inputs import get_default_project_directory, list_pool
from sdm_fast.review.learning import feature_loader
from tests.report.support import read_report_data
from tests.review.support import CLASSES, list_true_labels, read_saved_labels, write_pool
from tests.support import call_main, format_flags, read_csv_rows, snapshot_directory


def compute_accuracy(table):
    """Return the fraction of the images of `CLASSES` whose label is the name of their directory."""
    true_labels = np.array([Path(path).parent.name for path in table["path"]])
    return np.mean((table["label"] == true_labels)[true_labels != "odd"])


def test_session_goes_from_no_labels_to_sorted_directories(open_session, pool, tmp_path):
    session = open_session()
    with pytest.raises(InputError, match="label at least one image"):
        session.get_predictions()
    first_paths = session.suggest_images(16)
    assert {Path(path).parent.name for path in first_paths} == {*CLASSES, "odd"}
    session.set_labels({path: Path(path).parent.name.replace("odd", "_outlier") for path in first_paths})
    assert not set(first_paths) & set(session.suggest_images(80))

    table = session.get_predictions()
    assert compute_accuracy(table) == 1
    session.write_table(tmp_path / "scores.csv")
    rows = read_csv_rows(tmp_path / "scores.csv")
    assert list(rows[0]) == list(table) == list(pandas.DataFrame(table).columns)
    assert {row["path"]: row["label"] for row in rows} == dict(zip(table["path"], table["label"]))
    assert session.get_estimates()["flagged"] == table["is_outlier"].sum()

    originals = snapshot_directory(pool)
    session.sort_files(tmp_path / "sorted")
    sorted_directories = {content: path.parts[0] for path, content in snapshot_directory(tmp_path / "sorted").items()}
    for path, label, is_outlier in zip(table["path"], table["label"], table["is_outlier"]):
        assert sorted_directories[Path(path).read_bytes()] == ("_outlier" if is_outlier else label)
    assert snapshot_directory(pool) == originals
    with pytest.raises(InputError, match="inside the pool"):
        session.sort_files(pool / "sorted")
    with pytest.raises(InputError, match="overwrite an input"):
        session.write_table(session.project_directory / "labels.csv")

    session.write_report(tmp_path / "report.html")
    assert read_report_data(tmp_path / "report.html")["state"]["title"] == "insects"
    assert pool.parent.name not in (tmp_path / "report.html").read_text("utf-8")


def test_session_finds_clusters_similar_images_and_unconfirmed_label_errors(open_session, pool):
    session = open_session()
    session.set_labels(list_true_labels(pool, 8))
    session.set_keep(0.7)
    table = session.get_predictions()
    expected_groups = {path: group for path, group in zip(table["path"], table["group"]) if group}
    clusters = enumerate(session.get_outlier_clusters(), 1)
    assert {path: group for group, paths in clusters for path in paths} == expected_groups
    assert len(expected_groups) == table["is_outlier"].sum() > 0
    query = pool / "odd/00.png"
    similar_paths = session.find_similar_images(query, 5)
    assert [Path(path).parent.name for path in similar_paths] == ["odd"] * 5 and str(query) not in similar_paths
    with pytest.raises(InputError, match="no text tower"):
        session.find_images_by_text("brown spots")

    session.set_keep(1)
    assert not session.get_predictions()["is_outlier"].any() and session.get_outlier_clusters() == []
    with pytest.raises(InputError, match="keep"):
        session.set_keep(1.5)

    wrong_path = str(pool / "ant/15.png")
    session.set_labels({wrong_path: "bee"})
    assert session.get_label_errors() == [(wrong_path, "bee", "ant")]
    session.set_labels({wrong_path: "bee"})
    assert session.get_label_errors() == open_session().get_label_errors() == []


def test_set_labels_changes_nothing_if_one_entry_is_invalid(open_session, pool, project):
    session = open_session()
    session.set_labels({pool / "ant/00.png": "Cedar rust", pool / "ant/01.png": " cedar  RUST"})
    for name in ("", "unlabeled", "-1", "a\nb", "x" * 201, "'=1", "\udce9"):
        with pytest.raises(InputError, match="class name"):
            session.set_labels({pool / "ant/02.png": "ant", pool / "ant/03.png": name})
    with pytest.raises(InputError, match="neither in the pool"):
        session.set_labels({pool / "ant/02.png": "ant", "missing.png": "ant"})
    with pytest.raises(InputError, match="there is no class"):
        session.rename_class("dog", "ant")
    assert read_saved_labels(project) == {"ant/00.png": "Cedar rust", "ant/01.png": "Cedar rust"}


def test_labels_follow_content_through_moves_and_renames(open_session, pool, project, tmp_path, tiny_timm):
    photos = Path(shutil.copytree(pool, tmp_path / "photos"))
    open_session(photos).set_labels(list_true_labels(photos, 3))
    (photos / "ant/00.png").rename(photos / "odd/moved.png")
    shutil.copy(photos / "odd/00.png", photos / "ant/00.png")  # other content under a labeled name
    (photos / "bee/00.png").rename(tmp_path / "absent.png")
    photos = photos.rename(tmp_path / "renamed")
    expected = list_true_labels(photos, 3) | {str(photos / "odd/moved.png"): "ant"}
    del expected[str(photos / "ant/00.png")], expected[str(photos / "bee/00.png")]

    flags = ["--labeled", project / "labels.csv", "--unlabeled", photos, "--output", tmp_path / "scores.csv"]
    call_main(score.main, *flags, *format_flags(tiny_timm))
    rows = read_csv_rows(tmp_path / "scores.csv")
    assert {row["path"]: row["label"] for row in rows if float(row["inlier_score"]) == 1} == expected
    assert open_session(photos).get_labels() == expected
    assert read_saved_labels(project)["odd/moved.png"] == "ant"
    (tmp_path / "absent.png").rename(photos / "back.png")
    assert open_session(photos).get_labels()[str(photos / "back.png")] == "bee"


def test_labeled_sources_are_imported_without_overriding_later_edits(open_session, pool, tmp_path):
    examples = write_pool(tmp_path / "examples", seed=1, class_size=3)
    table = tmp_path / "more.csv"
    table.write_text(f"path,label\n{pool}/ant/00.png,ant\n{pool}/bee/00.png,ant\n")
    session = open_session(labeled=[examples, table])
    assert len(session.get_labels()) == 14 and len(session.get_predictions()["path"]) == 80
    session.rename_class("odd", "_outlier")
    session.set_labels({pool / "ant/00.png": None})
    table.write_text(f"path,label\n{pool}/ant/00.png,ant\n{pool}/bee/00.png,bee\n")
    expected = session.get_labels() | {str(pool / "bee/00.png"): "bee"}
    assert open_session(labeled=[examples, table]).get_labels() == open_session().get_labels() == expected
    assert compute_accuracy(session.get_predictions()) == 1


def test_default_project_directory_differs_between_pools(pool, tmp_path, monkeypatch):
    twin = write_pool(tmp_path / pool.name, seed=1, class_size=2)
    arrays = list(np.zeros((2, 8, 8, 3), np.uint8) + np.uint8([1, 2])[:, None, None, None])
    pools = [pool, twin, [pool / "ant"], [pool / "bee"], arrays[:1], arrays[1:]]
    directories = [get_default_project_directory(list_pool(images)) for images in pools]
    assert len(set(directories)) == len(pools)
    assert directories[0] == pool.with_name("insects.review")
    monkeypatch.chdir(pool)
    assert [get_default_project_directory(list_pool(images)) for images in (".", *pools[1:])] == directories


@pytest.mark.parametrize("form", ["tar.gz", "parquet", "paths", "pillow", "frame"])
def test_session_accepts_each_form_of_pool(open_session, pool, tmp_path, form):
    files = [pool / name / f"{number:02}.png" for name in CLASSES[:2] for number in range(6)]
    frame = pandas.DataFrame({"image": [file.read_bytes() for file in files]})
    frame.to_parquet(tmp_path / "pool.parquet")
    with tarfile.open(tmp_path / "pool.tar.gz", "w:gz") as archive:
        for index, file in enumerate(files):
            archive.add(file, f"{index:02}.png")
    in_memory = {"paths": files, "pillow": [Image.open(file) for file in files], "frame": frame}
    images = in_memory.get(form, tmp_path / f"pool.{form}")
    session = open_session(images, {"ant": [np.asarray(Image.open(pool / "ant/19.png"))]})
    paths = list(session.get_predictions()["path"])
    session.set_labels({paths[0]: "ant", paths[6]: "bee", paths[7]: "bee"})
    assert session.get_predictions()["label"].tolist() == ["ant"] * 6 + ["bee"] * 6
    assert open_session(images).get_labels() == {paths[0]: "ant", paths[6]: "bee", paths[7]: "bee"}
    if form in ("pillow", "frame"):
        with pytest.raises(InputError, match="in-memory"):
            session.sort_files(tmp_path / "sorted")
    else:
        session.sort_files(tmp_path / "sorted")
        assert len(snapshot_directory(tmp_path / "sorted")) == 12


def test_background_features_equal_those_of_embed(pool, project, tmp_path, tiny_timm, monkeypatch):
    monkeypatch.setattr(feature_loader, "_INITIAL_WINDOW_SIZE", 4)
    monkeypatch.setattr(feature_loader, "_INITIAL_BATCH_SIZE", 2)
    monkeypatch.setattr("sdm_fast.data.cache.scratch._MAX_IN_MEMORY_BYTES", 0)  # as for a large pool
    photos = write_pool(tmp_path / "photos", seed=2, class_size=6)
    (photos / "broken.jpg").write_text("not an image")
    for index, max_value in enumerate([3000] * 5 + [4000, 1000]):  # They share one bit depth, which is 12.
        pixels = np.random.default_rng(index).integers(max_value, size=(20, 20), dtype=np.uint16)
        Image.fromarray(pixels).save(photos / f"deep-{index}.png")
    session = ReviewSession(photos, None, project, **tiny_timm, background=True)
    assert len(session.suggest_images(100)) > 0
    session.close()
    feature_set = session.workspace.get_feature_set()
    features, paths = embed(photos, **tiny_timm, return_paths=True)
    assert session.workspace.catalog.paths[feature_set.pool_indices].tolist() == paths
    np.testing.assert_array_equal(feature_set.pool_features, features)
    assert isinstance(feature_set.pool_features, np.memmap)
    assert list(feature_set.skipped) == [str(photos / "broken.jpg")]


@pytest.mark.parametrize("has_examples", [True, False])
def test_saved_model_predicts_and_opens_new_pool(open_session, pool, tmp_path, has_examples):
    session = open_session()
    session.set_labels(list_true_labels(pool))
    session.save_model(tmp_path / "run")
    new_pool = write_pool(tmp_path / "new", seed=3, class_size=10)
    if has_examples:
        table = session.get_predictions()
        rows = Predictor(tmp_path / "run").predict(pool)
        assert [(row.label, row.is_outlier) for row in rows] == list(zip(table["label"], table["is_outlier"]))
        outputs = ["--output", tmp_path / "new.csv", "--report", tmp_path / "new.html"]
        call_main(predict.main, tmp_path / "run", new_pool, *outputs)
        assert len(read_report_data(tmp_path / "new.html")["thumbnails"]) == 40
    else:
        (tmp_path / "run/examples.npz").unlink()

    session = ReviewSession(new_pool, model=tmp_path / "run")
    assert compute_accuracy(session.get_predictions()) == 1
    assert (session.get_estimates()["estimated_accuracy_interval"] is not None) == has_examples
    session.rename_class("ant", "emmet")
    session.set_labels({new_pool / "odd/00.png": "moth", new_pool / "odd/01.png": "moth"})
    ReviewSession(new_pool, model=tmp_path / "run").save_model(tmp_path / "second-run")
    rows = Predictor(tmp_path / "second-run").predict([pool / "ant/19.png", pool / "odd/19.png"])
    assert [row.label for row in rows] == ["emmet", "moth"]
