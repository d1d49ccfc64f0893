"""`sdm-fast sort`."""

import csv
import errno
import fcntl
import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdm_fast.cli import score, sort
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.sources import compute_digest
from sdm_fast.pipeline.results import ResultOutputs, Results, write_results
from sdm_fast.pipeline.scored_pool import ScoredPool
from sdm_fast.pipeline.sorting import copying
from sdm_fast.pipeline.sorting.assignment import assign_directories
from sdm_fast.pipeline.sorting.copying import FileMode
from sdm_fast.pipeline.sorting.job import sort_images
from sdm_fast.report.predictions import ImageFiles, Predictions
from sdm_fast.utils.outputs import TABLE, Output
from tests.support import (
    call_main,
    capture_cli_error,
    format_flags,
    make_training_flags,
    read_csv_rows,
    snapshot_directory,
    write_class_directories,
)

HEADER = ("path", "label", "confidence", "is_outlier", "group")
ROWS = [
    ("pool/a/1.jpg", "cat", "0.9", "False", ""),
    ("pool/b/1.jpg", "cat", "0.5", "False", ""),
    ("pool/2.jpg", "dog", "0.8", "False", ""),
    ("pool/3.jpg", "dog", "0.9", "True", "2"),
    ("pool/4.jpg", "_outlier", "0.9", "False", ""),
]
EXPECTED_FILES = {
    "cat/1.jpg": "pool/a/1.jpg",
    "cat/1-2.jpg": "pool/b/1.jpg",
    "dog/2.jpg": "pool/2.jpg",
    "_outlier/group-2/3.jpg": "pool/3.jpg",
    "_outlier/4.jpg": "pool/4.jpg",
}


def write_table(rows, name="scores.csv", header=HEADER, **dialect):
    with Path(name).open("w", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])


def read_sorted_files(directory="sorted"):
    """Return the content of each sorted file, which is the path of its original."""
    return {str(name): content.decode() for name, content in snapshot_directory(Path(directory)).items()}


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, *_ in ROWS:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    write_table(ROWS)


def encode_image(index):
    """Return a PNG file whose content is different for each ``index``."""
    buffer = io.BytesIO()
    Image.new("RGB", (2, 2), (index, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def write_scored_table(table_path, source, paths, classes, labels, scores, threshold=0.5):
    """Write a table and its provenance as the commands do, without running a model."""
    files = ImageFiles(np.array(paths, object), ImageDecoder(16))
    predictions = Predictions(files, np.array(scores, np.float32), np.array(labels), np.full(len(paths), 0.75))
    columns = ("path", "inlier_score", "label", "confidence", "is_outlier")
    outputs = ResultOutputs(Output(Path(table_path), TABLE, "score"), columns, [Path(source)], sort_by_score=False)
    digests = np.array([compute_digest(path) for path in paths], np.uint64)
    write_results(outputs, Results(ScoredPool(predictions, classes, threshold), digests=digests))


def write_scored_pool(classes=("cat", "dog"), threshold=0.5):
    """Score four images in photos/: a cat, two dogs and an outlier."""
    Path("photos/sub").mkdir(parents=True)
    paths = [f"photos/sub/{index}.png" for index in range(4)]
    for index, path in enumerate(paths):
        Path(path).write_bytes(encode_image(index))
    write_scored_table("photos.csv", "photos", paths, list(classes), [0, 1, 1, 0], [1, 1, 1, 0.1], threshold)


def list_sorted_files(directory="sorted"):
    return sorted(map(str, snapshot_directory(Path(directory))))


def test_sort_creates_independent_files_with_original_mtime_and_permissions():
    os.utime("pool/2.jpg", (1000, 1000))
    Path("pool/2.jpg").chmod(0o600)
    before = snapshot_directory(Path("pool"))
    call_main(sort.main, "scores.csv", "sorted")
    assert read_sorted_files() == EXPECTED_FILES
    status = Path("sorted/dog/2.jpg").stat()
    assert (status.st_mtime, status.st_mode & 0o777) == (1000, 0o600)
    for destination in EXPECTED_FILES:
        with Path("sorted", destination).open("r+") as file:
            file.write("edited")
    assert snapshot_directory(Path("pool")) == before


def test_sort_checks_free_space_unless_files_share_blocks(monkeypatch, capsys):
    def reject_clone(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    def emulate_clone(destination, request, source_descriptor):
        assert request == fcntl.FICLONE
        os.write(destination.fileno(), os.read(source_descriptor, 100))

    usage = shutil.disk_usage(".")._replace(free=sum(len(row[0]) for row in ROWS) - 1)
    monkeypatch.setattr(copying.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(fcntl, "ioctl", reject_clone)
    assert "the copies need" in capture_cli_error(sort.main, capsys, "scores.csv", "new/sorted")
    assert not Path("new").exists()
    call_main(sort.main, "scores.csv", "linked", "--hardlinks")

    monkeypatch.setattr(fcntl, "ioctl", emulate_clone)
    call_main(sort.main, "scores.csv", "sorted")
    assert "5 reflinks" in capsys.readouterr().err
    assert read_sorted_files() == read_sorted_files("linked") == EXPECTED_FILES


def test_sort_does_not_accept_hard_links_as_copies(capsys):
    call_main(sort.main, "scores.csv", "sorted", "--hardlinks")
    assert "is not a copy of" in capture_cli_error(sort.main, capsys, "scores.csv", "sorted")


def test_sort_creates_hard_links_that_outlive_originals():
    before = snapshot_directory(Path("pool"))
    call_main(sort.main, "scores.csv", "sorted", "--hardlinks")
    assert snapshot_directory(Path("pool")) == before
    assert all(Path("sorted", destination).samefile(image) for destination, image in EXPECTED_FILES.items())
    shutil.rmtree("pool")
    assert read_sorted_files() == EXPECTED_FILES


def test_sort_follows_symbolic_link_source():
    Path("pool/2.jpg").rename("elsewhere.jpg")
    Path("pool/2.jpg").symlink_to("../elsewhere.jpg")
    call_main(sort.main, "scores.csv", "sorted")
    Path("elsewhere.jpg").unlink()
    assert read_sorted_files() == EXPECTED_FILES


def test_sort_copies_across_file_systems_and_keeps_mtime(monkeypatch, capsys):
    def raise_cross_device_error(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", raise_cross_device_error)
    os.utime("pool/2.jpg", (1000, 1000))
    for _ in range(2):
        call_main(sort.main, "scores.csv", "sorted", "--hardlinks")
    assert read_sorted_files() == EXPECTED_FILES
    assert Path("sorted/dog/2.jpg").stat().st_mtime == 1000
    assert "hard link" not in capsys.readouterr().err


def test_sort_supports_symlinks_and_unsure():
    call_main(sort.main, "scores.csv", "sorted", "--symlinks", "--unsure", 0.6)
    assert Path("sorted/_unsure/cat/1.jpg").readlink() == Path("pool/b/1.jpg").resolve()
    assert os.listdir("sorted/cat") == ["1.jpg"]  # noqa: PTH208


def test_sort_resumes_or_changes_nothing(capsys):
    call_main(sort.main, "scores.csv", "sorted")
    Path("sorted/dog/2.jpg").unlink()
    call_main(sort.main, "scores.csv", "sorted")
    assert read_sorted_files() == EXPECTED_FILES

    write_table([*ROWS[:2], ("pool/2.jpg", "bee", "0.8", "", ""), *ROWS[3:]])
    assert "contains files that the table does not list" in capture_cli_error(sort.main, capsys, "scores.csv", "sorted")
    assert read_sorted_files() == EXPECTED_FILES
    assert not Path("sorted/bee").exists()


def test_sort_never_overwrites_existing_file(capsys):
    Path("sorted/dog").mkdir(parents=True)
    Path("sorted/dog/2.jpg").write_text("mine")
    assert "sorted/dog/2.jpg" in capture_cli_error(sort.main, capsys, "scores.csv", "sorted")
    assert read_sorted_files() == {"dog/2.jpg": "mine"}


def test_assign_directories_accepts_spreadsheet_dialect():
    resaved = [
        (name, label, confidence.replace(".", ","), flag.upper(), group)
        for name, label, confidence, flag, group in ROWS
    ]
    write_table(reversed(resaved), "resaved.csv", delimiter=";")
    assert assign_directories(Path("resaved.csv"), 0.6) == assign_directories(Path("scores.csv"), 0.6)


UNSAFE_CLASS_NAMES = ["../x", "a/b", "a_b", "A_B", "..", ".", "/", "_changed", ".hidden", "é" * 300, "a\\b"]


@given(st.lists(st.sampled_from(UNSAFE_CLASS_NAMES), min_size=len(ROWS), max_size=len(ROWS)))
def test_sort_gives_each_class_a_safe_unique_directory(labels):
    write_table([(row[0], label, "1", "False", "") for row, label in zip(ROWS, labels)])
    shutil.rmtree("sorted", ignore_errors=True)
    call_main(sort.main, "scores.csv", "sorted")
    directories_by_image = {image: Path(destination).parent for destination, image in read_sorted_files().items()}
    pairs = {(label, str(directories_by_image[row[0]]).casefold()) for row, label in zip(ROWS, labels)}
    assert len(pairs) == len(set(labels)) == len({directory for _, directory in pairs})
    assert all(
        "/" not in directory and not directory.startswith(".") and directory != "_changed" for _, directory in pairs
    )


def test_sort_counts_missing_images(capsys):
    Path("pool/2.jpg").unlink()
    call_main(sort.main, "scores.csv", "sorted")
    assert "skipped 1 missing image, such as pool/2.jpg" in capsys.readouterr().err
    shutil.rmtree("pool")
    assert "no image of scores.csv exists" in capture_cli_error(sort.main, capsys, "scores.csv", "again")


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_sort_resolves_paths_from_any_directory(tiny_timm, monkeypatch, tmp_path, name):
    flags = make_training_flags(Path("job"))[:4]
    for output in ("out/scores.csv", f"out/{name}"):
        call_main(score.main, *flags, *format_flags(tiny_timm), "--output", output)
    assert json.loads(Path("out/scores.summary.json").read_text())["base_folder"] == ".."
    monkeypatch.chdir("pool")
    call_main(sort.main, f"../out/{name}", "../sorted")

    for row in read_csv_rows(tmp_path / "out/scores.csv"):
        directory = f"_outlier/group-{row['group']}" if row["is_outlier"] == "True" else row["label"]
        assert (tmp_path / row["path"]).read_bytes() in snapshot_directory(tmp_path / "sorted" / directory).values()


def test_sort_counts_classes_and_files_left_behind(capsys):
    write_scored_pool()
    for name in ("clip.mp4", "sub/other.MP4", "scan.dcm", "sub/cut.jpg", ".DS_Store"):
        Path("photos", name).write_text("content")
    call_main(sort.main, "photos.csv", "sorted")
    messages = capsys.readouterr().err
    assert "  2  dog\n  1  cat\n  1  _outlier\n" in messages
    assert "left behind 4 files of the pool that the table does not list (2 .mp4, 1 .dcm, 1 .jpg)" in messages


@pytest.mark.parametrize("has_provenance", [True, False])
@pytest.mark.parametrize("output", ["photos/sub", "photos/sub/new/sorted", "alias/sorted", "pool/../photos/sub/sorted"])
def test_sort_rejects_output_directory_inside_pool(capsys, output, has_provenance):
    write_scored_pool()
    Path("alias").symlink_to("photos/sub")
    if not has_provenance:
        Path(".photos.provenance.npz").write_text("damaged")
    before = sorted(Path("photos").rglob("*"))
    assert "is inside the pool" in capture_cli_error(sort.main, capsys, "photos.csv", output)
    assert sorted(Path("photos").rglob("*")) == before


def test_sort_rejects_pool_root_and_target_of_linked_subdirectory(capsys):
    write_scored_pool()
    Path("photos/sub").rename("disk")
    Path("photos/sub").symlink_to("../disk")
    for output in ("photos/sorted", "disk/sorted"):
        assert "is inside the pool photos" in capture_cli_error(sort.main, capsys, "photos.csv", output)


@pytest.mark.parametrize("table_name", ["photos.csv", "renamed.csv"])
def test_sort_reports_file_replaced_after_scoring(capsys, table_name):
    write_scored_pool()
    Path("photos.csv").rename(table_name)
    status = Path("photos/sub/1.png").stat()
    Path("photos/sub/1.png").write_bytes(encode_image(9))
    os.utime("photos/sub/1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime("photos/sub/2.png", (1000, 1000))
    call_main(sort.main, table_name, "sorted")
    assert "1 file changed after scoring, such as photos/sub/1.png" in capsys.readouterr().err
    assert list_sorted_files() == ["_changed/1.png", "_outlier/3.png", "cat/0.png", "dog/2.png"]


def test_sort_lets_edited_label_override_flag_and_confidence():
    rows = [
        ("pool/a/1.jpg", "dog", "0.1", "True", "1", "cat"),
        ("pool/b/1.jpg", "cat", "0.9", "True", "1", "cat"),
        ("pool/2.jpg", "Dog", "0.1", "", "", "cat"),
        ("pool/3.jpg", "dog", "0.9", "False", "1", "dog"),
        ("pool/4.jpg", "_outlier", "0.9", "False", "", "dog"),
    ]
    write_table(rows, header=(*HEADER, "predicted_label"))
    call_main(sort.main, "scores.csv", "sorted", "--unsure", 0.5)
    assert list_sorted_files() == ["_outlier/4.jpg", "_outlier/group-1/1.jpg", "dog/1.jpg", "dog/2.jpg", "dog/3.jpg"]


@pytest.mark.parametrize(
    ("classes", "threshold", "expected_directories"),
    [
        (["cat", "dog"], None, {"_unsure/cat", "_unsure/dog"}),
        ([], None, {"_unsure/known"}),
        ([], 0.5, {"known", "_outlier"}),
    ],
)
def test_sort_files_nothing_as_known_without_threshold(capsys, classes, threshold, expected_directories):
    write_scored_pool(classes, threshold)
    call_main(sort.main, "photos.csv", "sorted")
    assert {path.rpartition("/")[0] for path in list_sorted_files()} == expected_directories
    assert ("is_outlier is empty in 4 rows" in capsys.readouterr().err) == (threshold is None)


def write_container(path, contents):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
    elif path.suffix == ".parquet":
        images = [{"bytes": content, "path": name} for name, content in contents.items()]
        pyarrow.parquet.write_table(pyarrow.table({"image": images}), path)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in contents.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("name", ["photos.zip", "photos.tar.gz", "photos.parquet"])
def test_sort_copies_container_members_only_into_output_directory(tiny_timm, tmp_path, capsys, name):
    names = ["z/1.png", "a/1.png", "../../up.png", f"{tmp_path}/absolute.png", "a\\..\\b.png"]
    contents = {member_name: encode_image(index) for index, member_name in enumerate(names)}
    write_container(Path(name), contents)
    write_class_directories(Path("labeled"), ["ant", "bee"], 3)
    call_main(
        score.main, "--labeled", "labeled", "--unlabeled", name, *format_flags(tiny_timm), "--output", "out/s.csv"
    )
    before = snapshot_directory(tmp_path)
    for _ in range(2):
        call_main(sort.main, "out/s.csv", "x/y/sorted", "--hardlinks")
    created = {path: content for path, content in snapshot_directory(tmp_path).items() if path not in before}
    assert sorted(created.values()) == sorted(contents.values())
    assert all(path.is_relative_to("x/y/sorted") for path in created)
    assert "cannot link" in capture_cli_error(sort.main, capsys, "out/s.csv", "linked", "--symlinks")


NAME_FRAGMENTS = [*"aA1 \t\n\r,;|\"'=+-@%.\\é", "e\u0301", os.fsdecode(b"\xe9"), "file:", "%41"]
FILE_STEMS = st.lists(st.sampled_from(NAME_FRAGMENTS), min_size=1, max_size=4).map("".join)
CLASS_DIRECTORIES = {"cat": "cat", "=1+1": "=1+1", "7": "7", "é;x": "é;x", 'a,"b"': "a,_b_", "../up": "_._up"}


def resave_table(path, edits, delimiter, order):
    """Edit labels and save as a spreadsheet does: a BOM, another delimiter and row order, TRUE and decimal commas."""
    with Path(path).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for index, label in edits.items():
        rows[index]["label"] = label
    for row in rows:
        row["is_outlier"] = row["is_outlier"].upper()
        if delimiter == ";":
            row["confidence"] = row["confidence"].replace(".", ",")
    with Path("resaved.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows[index] for index in order)


@settings(max_examples=60)
@given(stems=st.lists(FILE_STEMS, min_size=1, max_size=5, unique=True), data=st.data())
def test_sort_round_trips_any_result_table(tmp_path_factory, stems, data):
    def draw_per_row(strategy):
        return data.draw(st.lists(strategy, min_size=len(stems), max_size=len(stems)))

    os.chdir(tmp_path_factory.mktemp("round-trip"))
    source = data.draw(st.sampled_from(["pool", "=pool", " pool", "file:pool"]))
    paths = [f"{source}/{stem}.png" for stem in stems]
    Path(source).mkdir()
    for index, path in enumerate(paths):
        Path(path).write_bytes(encode_image(index))
    classes = list(CLASS_DIRECTORIES)
    labels = draw_per_row(st.sampled_from(range(len(classes))))
    scores = draw_per_row(st.sampled_from([0.25, 0.75]))
    expected = [
        CLASS_DIRECTORIES[classes[label]] if score > 0.5 else "_outlier" for label, score in zip(labels, scores)
    ]

    table_format = data.draw(st.sampled_from(["csv", "parquet", ",", ";", "\t"]))
    table_name = "t.parquet" if table_format == "parquet" else "t.csv"
    write_scored_table(table_name, source, paths, classes, labels, scores)
    if table_format not in ("csv", "parquet"):
        edits = {index: "moth" for index, is_edited in enumerate(draw_per_row(st.booleans())) if is_edited}
        expected = [edits.get(index, directory) for index, directory in enumerate(expected)]
        resave_table(table_name, edits, table_format, data.draw(st.permutations(range(len(stems)))))
        table_name = "resaved.csv"

    sort_images(Path(table_name), Path("sorted"), 0.7, FileMode.COPY)
    actual = [(content, str(path.parent)) for path, content in snapshot_directory(Path("sorted")).items()]
    assert sorted(actual) == sorted((encode_image(index), directory) for index, directory in enumerate(expected))
