"""Build the native module with CMake and ninja, or leave it out if the machine has no C++ compiler.

SDM_FAST_NATIVE and SDM_FAST_CUDA are each auto (the default), on or off.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

KERNELS_PACKAGE = "sdm_fast.kernels"
BUILD_ERROR = (
    "error: the native module failed to build; the cause is above. It needs GCC or Clang, and Python's C headers "
    "(python3-dev on Debian and Ubuntu). Set SDM_FAST_NATIVE=off to install without it, on the slower reference backend"
)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output_directory = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output_directory,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "SDM_FAST_CUDA": os.environ.get("SDM_FAST_CUDA", "auto").lower(),
        }
        # --fresh: CMakeCache.txt may hold the path of a ninja in a deleted, isolated build environment.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", Path(__file__).resolve().parent, "-B", self.build_temp]
        configure += [f"-D{key}={value}" for key, value in options.items()]
        for command in (configure, ["cmake", "--build", self.build_temp]):
            if subprocess.run(command).returncode != 0:
                raise SystemExit(BUILD_ERROR)


def has_compiler() -> bool:
    """Return whether there is a C++ compiler to try. The kernels use GCC's vector extensions, which MSVC lacks."""
    if os.environ.get("CXX"):
        return True
    if sys.platform == "win32":
        return False
    # Without its developer tools, macOS has a c++ that fails and offers to install them.
    paths = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
    return any(subprocess.run([path, "--version"], capture_output=True).returncode == 0 for path in paths)


def should_build_native_module() -> bool:
    mode = os.environ.get("SDM_FAST_NATIVE", "auto").lower()
    if mode not in ("auto", "on", "off"):
        raise SystemExit(f"error: SDM_FAST_NATIVE must be auto, on or off, not {mode!r}")
    if mode != "auto":
        return mode == "on"
    if os.environ.get("SDM_FAST_CUDA", "").lower() == "on" or has_compiler():
        return True
    print("sdm_fast: found no C++ compiler, so the ops will use the reference backend", file=sys.stderr)
    return False


def list_packages() -> list[str]:
    """Do not follow the symbolic link sdm_fast/kernels, which a checkout on Windows does not have."""
    packages = find_packages(include=["sdm_fast", "sdm_fast.*"], exclude=[KERNELS_PACKAGE, f"{KERNELS_PACKAGE}.*"])
    return [*packages, KERNELS_PACKAGE, *(f"{KERNELS_PACKAGE}.{name}" for name in find_packages("kernels"))]


if __name__ == "__main__":
    setup(
        packages=list_packages(),
        package_dir={KERNELS_PACKAGE: "kernels"},
        ext_modules=[Extension("sdm_fast._native", sources=[])] if should_build_native_module() else [],
        cmdclass={"build_ext": CMakeBuild},
    )
