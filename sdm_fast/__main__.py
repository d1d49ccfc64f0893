"""The entry point of ``python -m sdm_fast`` and of the ``sdm-fast`` script."""

import gc
import sys

from sdm_fast.cli.main import main as run_command


def main() -> None:
    """Run a command in a process that exits afterward."""
    run_command()
    # Frozen objects are exempt from the garbage collections at exit, which take a tenth of the time of importing torch.
    if "triton" not in sys.modules:  # Its bindings would report them as leaks.
        gc.freeze()


if __name__ == "__main__":
    main()
