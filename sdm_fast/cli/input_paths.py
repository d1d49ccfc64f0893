"""Check that a command's input paths exist, before it spends seconds on importing torch."""

import contextlib
import dataclasses
import difflib
import os
from pathlib import Path
from typing import Any

from sdm_fast.config.options import DEFAULT_RUNS_DIRECTORY, INPUT_OPTIONS
from sdm_fast.errors import InputError

# An option with one of these names is an input in every command.
_INPUT_OPTIONS = frozenset({*INPUT_OPTIONS, "config", "images", "labels", "model", "pool", "run", "table"})


def _flatten_options(options: Any) -> dict[str, Any]:
    """Return the values of the dataclass ``options``, and of those nested in it, by option name."""
    values: dict[str, Any] = {}
    for name, value in vars(options).items():
        values |= _flatten_options(value) if dataclasses.is_dataclass(value) else {name: value}
    return values


def _collect_input_paths(options: Any) -> dict[str, list[Path]]:
    """Return the paths of each input option that is set in the dataclass ``options``."""
    return {
        name: list(value) if isinstance(value, tuple | list) else [value]
        for name, value in _flatten_options(options).items()
        if name in _INPUT_OPTIONS and value
    }


def _may_resume_run(options: Any) -> bool:
    """Return whether the command may resume a run, which has its own weights and needs no ``--weights`` file."""
    values = _flatten_options(options)
    if "out" not in values:
        return False
    config_has_run = values.get("config") is not None and values["config"].with_name("run.json").exists()
    return config_has_run or (values["out"] / "run.json" if values["out"] else DEFAULT_RUNS_DIRECTORY).exists()


def _format_suggestion(path: Path) -> str:
    with contextlib.suppress(OSError):
        for name in difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8):  # noqa: PTH208
            if name != path.name:  # A broken symbolic link matches itself.
                return f"; did you mean {path.with_name(name)}?"
    return ""


def _is_archive_member(path: Path) -> bool:
    if not any(parent.is_file() for parent in path.parents):
        return False
    from sdm_fast.data.sources import path_exists

    return path_exists(path)  # The archive's index is cached, so the job does not read it again.


def _check_paths_exist(paths_by_option: dict[str, list[Path]]) -> None:
    for paths in paths_by_option.values():
        for path in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111 (does not raise for ~name)
            if not path.exists() and not _is_archive_member(path):
                raise InputError(f"{path} does not exist{_format_suggestion(path)}")


def check_input_paths(options: Any) -> None:
    """Raise ``InputError`` if an input path in the dataclass ``options``, or in its TOML file, does not exist."""
    flag_paths = _collect_input_paths(options)
    optional_paths: dict[str, list[Path]] = {"weights": []} if _may_resume_run(options) else {}
    _check_paths_exist(flag_paths | optional_paths)
    for config_path in flag_paths.get("config", ()):
        from sdm_fast.config.toml_file import read_config

        _check_paths_exist(_collect_input_paths(read_config(config_path)) | flag_paths | optional_paths)
