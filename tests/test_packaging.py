"""The contents of a wheel, and the decision to build the native module. An editable install checks neither."""

import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def setup_script(monkeypatch):
    monkeypatch.chdir(ROOT)
    for name in ("CXX", "SDM_FAST_CUDA", "SDM_FAST_NATIVE"):
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_wheel_includes_every_source_file(setup_script):
    packages = set(setup_script.list_packages())
    data_patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    for directory, _, file_names in (ROOT / "sdm_fast").walk(follow_symlinks=True):
        for path in (directory / name for name in file_names if not name.endswith((".pyc", ".so"))):
            assert ".".join(directory.relative_to(ROOT).parts) in packages, path
            assert any(map(path.match, ["*.py", *data_patterns])), path


@pytest.mark.parametrize(
    ("compiler_status", "environment", "expected"),
    [
        (0, {}, True),
        (None, {}, False),
        (1, {}, False),  # the placeholder of macOS
        (None, {"CXX": "missing++"}, True),
        (None, {"SDM_FAST_CUDA": "on"}, True),
        (None, {"SDM_FAST_NATIVE": "on"}, True),
        (0, {"SDM_FAST_NATIVE": "off"}, False),
    ],
)
def test_setup_builds_native_module_if_compiler_exists_or_is_requested(
    setup_script, tmp_path, monkeypatch, compiler_status, environment, expected
):
    if compiler_status is not None:
        (tmp_path / "c++").write_text(f"#!/bin/sh\nexit {compiler_status}\n")
        (tmp_path / "c++").chmod(0o755)
    for name, value in {"PATH": str(tmp_path), **environment}.items():
        monkeypatch.setenv(name, value)
    assert setup_script.should_build_native_module() is expected


def test_setup_fails_if_compiler_cannot_build(tmp_path):
    (tmp_path / "c++").write_text('#!/bin/sh\ntest "$1" = --version\n')
    (tmp_path / "c++").chmod(0o755)
    process = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-temp", tmp_path / "temp", "--build-lib", tmp_path / "lib"],
        cwd=ROOT,
        env={"PATH": f"{tmp_path}:{Path(sys.executable).parent}"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode != 0
    assert "SDM_FAST_NATIVE=off" in process.stderr
