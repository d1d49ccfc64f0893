"""The help of `sdm-fast` and of each command."""

import dataclasses
import importlib
import re
import shlex
import subprocess
import sys

import pytest

from sdm_fast.cli import main
from sdm_fast.cli.common import parse_flags
from sdm_fast.config import Config, GroupedOptions, format_flag


def get_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"sdm_fast.cli.{command}").main(["--help"])
    return capsys.readouterr().out


def test_main_lists_commands_in_workflow_order(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sdm-fast", "--help"])
    main.main()
    commands = re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE)
    assert commands == list(main.COMMANDS)
    assert commands[:5] == ["review", "score", "sort", "train", "predict"]


@pytest.mark.parametrize("command", main.COMMANDS)
def test_help_gives_example_that_parses(command, capsys):
    (example,) = re.findall(rf"Example: sdm-fast {command}(.*)", get_help(command, capsys))
    options_type = importlib.import_module(f"sdm_fast.cli.{command}").Options
    assert isinstance(parse_flags(options_type, command, shlex.split(example)), options_type)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sort", "TABLE DIRECTORY"),
        ("predict", "RUN IMAGE"),
        ("evaluate", "RUN"),
        ("export", "RUN"),
        ("reproduce", "EXPERIMENT"),
    ],
)
def test_help_names_positional_arguments(command, expected, capsys):
    assert expected in get_help(command, capsys).splitlines()[0]


def test_train_help_lists_every_option_in_groups(capsys):
    text = get_help("train", capsys)
    assert all(f"{group.name} options" in text for group in dataclasses.fields(GroupedOptions))
    assert all(format_flag(option.name) in text for option in dataclasses.fields(Config))


def test_commands_import_no_torch_before_parsing():
    modules = ", ".join(f"sdm_fast.cli.{command}" for command in main.COMMANDS)
    script = f"import sys, sdm_fast.__main__, {modules}; assert not {{'torch', 'numpy'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
