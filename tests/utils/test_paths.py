"""Windows's drives and backslashes, simulated with ``ntpath``."""

import ntpath
import os
import types
import zipfile

import pytest

from sdm_fast.data import sources
from sdm_fast.utils import paths


@pytest.fixture(autouse=True)
def windows_paths(monkeypatch):
    monkeypatch.setattr(paths, "os", types.SimpleNamespace(path=ntpath, sep="\\"))


@pytest.mark.parametrize(("start", "expected"), [(r"E:\project", r"..\photos\1.jpg"), (r"C:\a", r"E:\photos\1.jpg")])
def test_get_relative_path_is_absolute_across_drives(start, expected):
    assert paths.get_relative_path(r"E:\photos\1.jpg", start) == expected


def test_sources_read_archive_member_with_backslashes_and_without_pread(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pread")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat/1.jpg", b"first\r\n")
        archive.writestr("cat/2.jpg", b"second\x1a")
    members = [rf"{tmp_path}/photos.zip\cat\2.jpg", rf"{tmp_path}/photos.zip\dog\..\cat\1.jpg"]
    assert list(map(sources.read_bytes, members)) == [b"second\x1a", b"first\r\n"]
    assert sources.get_file_names(members) == dict(zip(members, ["2.jpg", "1.jpg"]))
