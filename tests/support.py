"""Generate small datasets, run commands, and inspect their output. All test packages share these helpers."""

import contextlib
import csv
import json
import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from sdm_fast.config import format_flag
from sdm_fast.data.loading import list_unlabeled_files, load_file_listings
from tests import preloaded

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]


def mark_slow_except(values, *quick_values):
    """Return ``values`` as test parameters. All but ``quick_values``, which take the same code paths, are slow."""
    return [value if value in quick_values else pytest.param(value, marks=pytest.mark.slow) for value in values]


def require_shared_file(name):
    """Return the path of ``../shared/data/<name>`` relative to the repository root, or skip the calling test."""
    path = REPOSITORY_ROOT.parent / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"needs ../shared/data/{name}, which is not part of the repository")
    return path


def make_image(class_index, generator, size=(16, 16)):
    """Return a Pillow image of uniform noise around a color that depends only on ``class_index``."""
    width, height = size
    color = np.random.default_rng(class_index).integers(40, 215, 3)
    noise = generator.integers(-30, 30, (height, width, 3))
    return Image.fromarray((color + noise).astype(np.uint8))


def write_class_directories(directory, class_names, count, seed=0, size=(16, 16), first_class_index=0):
    """Write ``count`` PNG files into a new subdirectory for each of ``class_names``, and return ``directory``."""
    generator = np.random.default_rng(seed)
    for class_index, name in enumerate(class_names, first_class_index):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            make_image(class_index, generator, size).save(directory / name / f"{index}.png")
    return directory


def make_training_flags(root, classes=("ant", "bee", "cat"), labeled_count=20):
    """Write labeled, pool and test directories under ``root``, and return the flags for a short run on them."""
    write_class_directories(root / "labeled", classes, labeled_count, seed=1)
    write_class_directories(root / "pool", [*classes, "odd"], 15, seed=2)
    write_class_directories(root / "test", [*classes, "odd"], 10, seed=3)
    sources = ["--labeled", root / "labeled", "--unlabeled", root / "pool", "--test", root / "test"]
    return [*sources, "--arch", "small", "--image-size", 16, "--batch-size", 8, "--steps", 12, "--device", "cpu"]


def remove_flag(flags, name):
    """Return a copy of ``flags`` without the flag ``name`` and its value."""
    index = flags.index(name)
    return flags[:index] + flags[index + 2 :]


def format_flags(options):
    """Convert a dict of options to a list of command-line arguments."""
    return [argument for name, value in options.items() for argument in (format_flag(name), value)]


def call_main(main, *arguments):
    """Run a command's ``main`` function in this process."""
    main([str(argument) for argument in arguments])


def run_training(*arguments):
    """Run `train` in this process and return its metrics. The last argument is the output directory."""
    from sdm_fast.cli import train  # Most tests that use this module do not need to import the trainer.

    *flags, output_directory = arguments
    call_main(train.main, *flags, "--out", output_directory)
    return json.loads((output_directory / "metrics.json").read_text())


def build_python_command(*arguments):
    """Return a command for ``-m MODULE ...`` or ``-c CODE ...`` whose process starts with torch and timm imported."""
    return [preloaded.get_python(), *map(str, arguments)]


def run_python(*arguments, **options):
    return subprocess.run(build_python_command(*arguments), **{"timeout": 200, **options})


def start_python(*arguments, **options):
    return subprocess.Popen(build_python_command(*arguments), **options)


def build_command(*arguments):
    return build_python_command("-m", "sdm_fast", *arguments)


def run_cli_subprocess(*arguments, **options):
    return run_python("-m", "sdm_fast", *arguments, capture_output=True, text=True, **options)


def run_gpu_check(results, *arguments):
    """Run `make gpu-check` at tiny sizes with a generous time limit, and assert that it passes."""
    script = f"""
import runpy, sys
sys.executable = {preloaded.get_python()!r}
runpy.run_module("bench.gpu_check", run_name="__main__")
"""
    process = run_python(
        *("-c", script, "--tiny", "--minutes", "60", "--results", results, *arguments),
        cwd=REPOSITORY_ROOT,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST")},
        timeout=3600,
    )
    assert process.returncode == 0, "\n".join(log.read_text()[-2000:] for log in results.glob("*.log"))


def start_torchrun(*arguments):
    """Start a module under torchrun with two ranks, and return the launcher's ``Popen``."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port} -m"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHON_EXEC": preloaded.get_python()}
    return start_python(*launcher.split(), *arguments, cwd=REPOSITORY_ROOT, env=environment)


def get_worker_pids(launcher):
    """Return the process ids of the workers that the torchrun process ``launcher`` has started."""
    launcher_pid = preloaded.get_real_pid(launcher.pid)
    proxy_pids = Path(f"/proc/{launcher_pid}/task/{launcher_pid}/children").read_text().split()
    return list(map(preloaded.get_real_pid, proxy_pids))


def load_images(directory, decoder):
    """Load the images under ``directory`` as training does. Return the dataset and the skipped files."""
    (loaded,), _ = load_file_listings([list_unlabeled_files(directory)], decoder)
    return loaded.images, loaded.skipped


def load_checkpoint_tensors(run_directory):
    return safetensors.torch.load_file(run_directory / "checkpoint.safetensors")


def assert_same_weights(first_directory, second_directory):
    first_tensors, second_tensors = map(load_checkpoint_tensors, (first_directory, second_directory))
    torch.testing.assert_close(first_tensors, second_tensors, rtol=0, atol=0)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def snapshot_directory(directory):
    """Map the relative path of every file under ``directory`` to its content."""
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@contextlib.contextmanager
def override_fp32_precision(backend, value):
    """Set ``fp32_precision`` of a torch backend temporarily, and assert that the body does not change it."""
    previous_value = backend.fp32_precision
    backend.fp32_precision = value
    try:
        yield
        assert backend.fp32_precision == value
    finally:
        backend.fp32_precision = previous_value


def capture_cli_error(main, capsys, *arguments):
    """Assert that a command exits with status 2 and one error line, and return that line."""
    capsys.readouterr()
    try:
        call_main(main, *arguments)
    except SystemExit as system_exit:
        lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
        assert system_exit.code == 2
        assert len(lines) == 1
        return lines[0]
    raise AssertionError("the command did not fail")
