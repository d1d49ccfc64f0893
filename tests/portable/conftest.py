"""Build a wheel without a compiler, and install it in a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import REPOSITORY_ROOT

SOURCE_FILES = ("CMakeLists.txt", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py")
SOURCE_DIRECTORIES = ("csrc", "kernels", "sdm_fast")
# Triton exists only for Linux, and the rest only for the tests.
HIDDEN_PACKAGES = "triton datasets openpyxl pandas pillow_heif pytest"


def copy_checkout(directory):
    """Copy the sources as git checks them out on Windows, where a symbolic link becomes a text file."""
    for name in SOURCE_DIRECTORIES:
        ignore = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, symlinks=True, ignore=ignore)
    for name in SOURCE_FILES:
        shutil.copy(REPOSITORY_ROOT / name, directory)
    (directory / "sdm_fast/kernels").unlink()
    (directory / "sdm_fast/kernels").write_text("../kernels")


def run_pip(*arguments, empty_directory):
    environment = {"PATH": str(empty_directory), "PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1"}
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], env=environment, check=True, timeout=300)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    source, output, empty = map(tmp_path_factory.mktemp, ("source", "wheel", "empty"))
    copy_checkout(source)
    run_pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", output, source, empty_directory=empty)
    shutil.rmtree(source)
    (path,) = output.iterdir()
    return path


@pytest.fixture(scope="session")
def wheel_environment(wheel, tmp_path_factory, isolated_cache):
    """Return the environment variables under which ``python`` and ``sdm-fast`` are the only programs."""
    directory, empty = map(tmp_path_factory.mktemp, ("environment", "empty"))
    venv.create(directory, symlinks=True)
    run_pip("--python", directory / "bin/python", "install", "--no-deps", wheel, empty_directory=empty)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    shutil.copy(Path(__file__).with_name("hide_linux.py"), site_packages)
    # This shares the installed dependencies, but not the .pth file that makes the checkout importable.
    lines = [sysconfig.get_path("purelib"), "import hide_linux; hide_linux.install()"]
    (site_packages / "hide_linux.pth").write_text("\n".join(lines))
    return {
        "PATH": str(directory / "bin"),
        "HOME": str(tmp_path_factory.mktemp("home")),
        "HIDDEN_PACKAGES": HIDDEN_PACKAGES,
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNDEFAULTENCODING": "1",
        "SDM_FAST_CACHE": os.environ["SDM_FAST_CACHE"],
    }
