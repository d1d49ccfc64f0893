"""The label store, without a backbone."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from sdm_fast import InputError
from sdm_fast.data.labels.sources import read_labels
from sdm_fast.review.catalog import ImageCatalog
from sdm_fast.review.class_names import assign_keys
from sdm_fast.review.label_editor import LabelEditor
from sdm_fast.review.project import Project
from tests.review.support import HOSTILE_NAMES, fill_disk, read_saved_labels

IMAGE_COUNT = 6
NAMES = st.sampled_from([*HOSTILE_NAMES, "None", "-x", "é", "_outlier"])
EDITOR_INDICES = st.integers(0, 1)


def open_editor(paths, directory):
    return LabelEditor(Project(directory), ImageCatalog(paths, paths))


def read_labels_by_index(editor):
    labels = editor.get_labels()
    names = dict(enumerate(labels.classes)) | {-2: "_outlier"}
    return {index: names[label] for index, label in enumerate(labels.labels.tolist()) if label != -1}


class LabelStoreMachine(RuleBasedStateMachine):
    """Two editors on one directory behave like one dict."""

    def __init__(self, paths, root):
        super().__init__()
        self.paths = paths
        self.directory = Path(tempfile.mkdtemp(dir=root))
        self.editors = [open_editor(paths, self.directory) for _ in range(2)]
        self.expected = {}
        self.keys = {}

    def list_classes(self):
        return sorted(set(self.expected.values()) - {"_outlier"})

    @rule(
        editor=EDITOR_INDICES,
        labels=st.dictionaries(st.integers(0, IMAGE_COUNT - 1), st.none() | NAMES),
        is_group=st.booleans(),
    )
    def set_labels(self, editor, labels, is_group):
        self.editors[editor].set_labels(labels, [list(labels)] * is_group)
        self.expected = {index: name for index, name in (self.expected | labels).items() if name}

    @precondition(list_classes)
    @rule(editor=EDITOR_INDICES, new_name=NAMES, is_undone=st.booleans(), data=st.data())
    def rename_class(self, editor, new_name, is_undone, data):
        old_name = data.draw(st.sampled_from(self.list_classes()))
        change = self.editors[editor].rename_class(old_name, new_name)
        if is_undone:
            self.editors[editor].undo_change(change)
            return
        self.keys.setdefault(new_name, self.keys[old_name])
        self.expected = {index: new_name if name == old_name else name for index, name in self.expected.items()}

    @rule(editor=EDITOR_INDICES, name=NAMES)
    def undo_after_other_edit(self, editor, name):
        change = self.editors[editor].set_labels({0: "first", 1: "first"})
        self.editors[1 - editor].set_labels({1: name})
        self.editors[editor].undo_change(change)
        self.expected[1] = name
        self.keys = {}  # A class that has lost its last image in between may get another key.

    @rule(editor=EDITOR_INDICES)
    def fail_on_full_disk(self, editor):
        with fill_disk(), pytest.raises(OSError, match="No space"):
            self.editors[editor].set_labels({2: "lost"})

    @rule(editor=EDITOR_INDICES)
    def reopen_project(self, editor):
        self.editors[editor] = open_editor(self.paths, self.directory)

    @invariant()
    def check_labels_and_keys(self):
        assert [read_labels_by_index(editor) for editor in self.editors] == [self.expected] * 2
        if self.expected:
            labels_by_path = read_labels(self.directory / "labels.csv").labels_by_path
            indices = [self.paths.index(str(Path(path).resolve())) for path in labels_by_path]
            assert dict(zip(indices, labels_by_path.values())) == self.expected
        editor = self.editors[0]
        keys = assign_keys(editor.get_labels().classes, editor.project.get_state().settings.keys)
        assert len(set(keys.values())) == len(self.list_classes())
        assert all(self.keys.get(name, key) == key for name, key in keys.items())
        self.keys = keys


@pytest.fixture
def paths(pool):
    return sorted(map(str, pool.glob("*/*.png")))


def test_label_store_matches_dict_model(paths, tmp_path):
    run_state_machine_as_test(
        lambda: LabelStoreMachine(paths[:IMAGE_COUNT], tmp_path),
        settings=settings(max_examples=10, stateful_step_count=12),
    )


def test_concurrent_editors_lose_no_label(paths, project):
    editors = [open_editor(paths, project) for _ in range(3)]
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(lambda index: editors[index % 3].set_labels({index: f"class {index % 7}"}), range(60)))
    assert read_labels_by_index(open_editor(paths, project)) == {index: f"class {index % 7}" for index in range(60)}


@pytest.mark.parametrize(
    ("name", "content"),
    [("labels.csv", "path,label\na.png,cat\n"), ("labels.csv", "notes"), ("review.json", '{"mine": 1}')],
)
def test_project_leaves_foreign_file_unchanged(project, name, content):
    project.mkdir()
    (project / name).write_text(content)
    with pytest.raises(InputError, match=name):
        Project(project)
    assert (project / name).read_text() == content


def test_project_reads_edits_made_in_spreadsheet(paths, project):
    editor = open_editor(paths, project)
    editor.set_labels({0: "ant", 1: "ant"})
    text = (project / "labels.csv").read_text().replace(",ant,", ",emmet,", 1) + f"{paths[2]},bee,,,,,,\n"
    (project / "labels.csv").write_text(text.replace(",", ";"), "utf-8-sig")
    editor.set_labels({3: "cat"})
    assert list(read_saved_labels(project).values()) == ["emmet", "ant", "bee", "cat"]


def test_assign_keys_gives_digit_class_its_own_key():
    assert assign_keys(["x", "1", "y"], {"y": "2", "gone": "3"}) == {"1": "1", "y": "2", "x": "3"}
    assert len(assign_keys([f"class {number}" for number in range(12)], {})) == 10
