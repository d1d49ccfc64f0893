"""``sdm-fast train``: train a classifier and an outlier detector."""

from dataclasses import dataclass

from sdm_fast.cli.common import parse_options, run_as_command, run_distributed_job
from sdm_fast.config import GroupedOptions


@dataclass(frozen=True)
class Options(GroupedOptions):
    """Train or fine-tune a classifier and an outlier detector, then score the pool with them.

    An option that is not given takes a default, which may depend on the dataset, the architecture and the method.
    The run's config.toml lists the resolved values.

    Example: sdm-fast train --labeled labeled/ --unlabeled unsorted/ --out runs/mine
    """


@run_as_command()
def main(arguments: list[str] | None = None) -> None:
    """Run the command with ``arguments``, by default ``sys.argv[1:]``."""
    config = parse_options(Options, "train", arguments).to_config()
    from sdm_fast.engine.training import train
    from sdm_fast.runs.directory import merge_config_file
    from sdm_fast.runs.metrics import format_summary

    with run_distributed_job(merge_config_file(config).device or "auto") as distributed:
        metrics = train(config, distributed)
        if distributed.is_main_process:
            print(format_summary(metrics))
