"""The ``sdm-fast`` entry point, which dispatches to a command."""

import importlib
import sys

from sdm_fast import __version__
from sdm_fast.cli.common import handle_user_errors
from sdm_fast.errors import InputError

# In the order of a typical workflow.
COMMANDS = {
    "review": "label a pool in the browser, starting from no labels, and sort it",
    "score": "classify an unlabeled pool and flag its outliers, without training",
    "sort": "sort the images of a result table into one directory per class",
    "train": "train or fine-tune a classifier and an outlier detector",
    "predict": "classify new images with a run, and flag the outliers",
    "evaluate": "evaluate a run on its test set",
    "export": "export a run to ONNX",
    "cache": "show or clear the cache of features and decoded images",
    "info": "show the build configuration, and the backend of each op",
    "reproduce": "run the experiments of a table or figure in the papers",
}


def _format_help() -> str:
    lines = [
        "usage: sdm-fast COMMAND [--help]",
        "       sdm-fast --version",
        "",
        *(f"  {name:10} {description}" for name, description in COMMANDS.items()),
        "",
        "Examples:",
        "  sdm-fast review unsorted/",
        "  sdm-fast score --labeled labeled/ --unlabeled unsorted/",
        "  sdm-fast sort scores.csv sorted/",
    ]
    return "\n".join(lines)


@handle_user_errors()
def main() -> None:
    """Run the command that ``sys.argv`` names."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in COMMANDS:
        importlib.import_module(f"sdm_fast.cli.{command}").main(arguments)
    elif command in ("-h", "--help"):
        print(_format_help())
    elif command == "--version":
        print(__version__)
    else:
        raise InputError(f"unknown command {command!r}; the commands are {', '.join(COMMANDS)}")
