"""End-to-end runs: error reporting, and resuming after an interruption."""

import errno
import os
import signal
import subprocess
import time

import pytest
import torch

from sdm_fast.cli import train
from sdm_fast.cli.common import parse_options
from sdm_fast.config import Config
from sdm_fast.engine import training
from sdm_fast.runs import checkpoint, logs
from sdm_fast.runs.directory import merge_config_file
from tests.engine.support import PAPER_METHODS, patch_before_step
from tests.support import (
    assert_same_weights,
    build_command,
    call_main,
    capture_cli_error,
    make_training_flags,
    remove_flag,
    run_training,
)


def read_checkpoint_step(run_directory):
    return checkpoint.load_tensor_file(run_directory / "checkpoint.safetensors").header.step


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_trainer_saves_on_signal_and_resumes_exactly(training_flags, tmp_path, monkeypatch, method):
    flags = [*remove_flag(training_flags, "--test"), "--method", method]
    signum = signal.SIGINT if len(method) % 2 else signal.SIGTERM
    run_training(*flags, "--eval-every", 5, "--log-every", 3, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signum)):
        patch_before_step(patch, 6, lambda _: os.kill(os.getpid(), signum))
        run_training(*flags, tmp_path / "interrupted")
    assert read_checkpoint_step(tmp_path / "interrupted") == 7
    run_training(*flags, tmp_path / "interrupted")
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_train_saves_and_raises_keyboard_interrupt_on_sigint(tmp_path, monkeypatch):
    patch_before_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        training.train(Config(steps=9, batch_size=4, out=tmp_path))
    assert read_checkpoint_step(tmp_path) == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_train_continues_if_sigint_is_ignored(tmp_path, monkeypatch):
    patch_before_step(monkeypatch, 1, lambda _: os.kill(os.getpid(), signal.SIGINT))
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        assert training.train(Config(steps=3, batch_size=4, out=tmp_path))["steps"] == 3
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_train_rejects_eps_below_float32_limit(tmp_path):
    with pytest.raises(ValueError, match="--eps must be 0 or at least 0.0001, not 1e-09"):
        training.train(Config(eps=1e-9, out=tmp_path))


def test_trainer_resumes_exactly_after_kill_during_save(training_flags, tmp_path):
    flags = [*training_flags, "--steps", 30, "--checkpoint-every", 0, "--eval-every", 30]
    interrupted = tmp_path / "interrupted"

    def list_temp_files():
        return set(interrupted.glob(".checkpoint.*.partial"))

    for _ in range(2):
        previous_temp_files = list_temp_files()
        with subprocess.Popen(build_command("train", *flags, "--out", interrupted)) as process:
            while not ((interrupted / "checkpoint.safetensors").exists() and list_temp_files() - previous_temp_files):
                assert process.poll() is None
                time.sleep(0.0005)
            process.kill()
    run_training(*flags, interrupted)
    run_training(*flags, tmp_path / "uninterrupted")
    assert_same_weights(tmp_path / "uninterrupted", interrupted)
    logged_steps = [record["step"] for record in logs.read_log(interrupted / "log.jsonl") if record["kind"] == "train"]
    assert logged_steps == list(range(1, 31))
    assert not list_temp_files()


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("full disk", "checkpoint.safetensors: No space left"),
        ("NaN", "NaN or infinite by step 6; the checkpoint of step 5 is kept"),
        ("second process", "another process is training"),
    ],
)
def test_trainer_reports_failure_and_keeps_last_valid_checkpoint(
    training_flags, tmp_path, monkeypatch, capsys, fault, expected_message
):
    flags = [*training_flags, "--checkpoint-every", 0, "--out", tmp_path]

    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def inject_fault(step):
        if fault == "full disk":
            patch.setattr(os, "fsync", raise_no_space)
        elif fault == "NaN":
            step.model.classifier.bias.data.fill_(torch.nan)
        else:
            call_main(train.main, *flags)

    with monkeypatch.context() as patch:
        patch_before_step(patch, 5, inject_fault)
        assert expected_message in capture_cli_error(train.main, capsys, *flags)
    saved = checkpoint.load_tensor_file(tmp_path / "checkpoint.safetensors")
    assert saved.header.step == 5
    assert all(tensor.isfinite().all() for tensor in saved.tensors.values())
    assert not list(tmp_path.glob(".*.partial"))
    assert run_training(*training_flags, tmp_path)["steps"] == 12


@pytest.mark.parametrize(
    "error", [ValueError("internal"), FloatingPointError("internal"), OSError("internal"), KeyError("internal")]
)
def test_train_command_propagates_internal_errors(training_flags, tmp_path, monkeypatch, error):
    def raise_error(_):
        raise error

    patch_before_step(monkeypatch, 0, raise_error)
    with pytest.raises(type(error), match="internal"):
        run_training(*training_flags, tmp_path)


def test_trainer_logs_and_warns_of_collapsed_pseudo_labels(training_flags, tmp_path, monkeypatch, capsys):
    patch_before_step(monkeypatch, 23, lambda step: step.model.classifier.bias.data[1].fill_(1000))
    run_training(*training_flags, "--steps", 24, tmp_path)
    record = logs.read_log(tmp_path / "log.jsonl")[23]
    assert record["mask_rate"] == 1
    assert record["pseudo_labels"] == [0, 16, 0]
    assert "collapsed at step 24: 100% are 'bee'" in capsys.readouterr().err


def test_train_command_accepts_fewer_images_than_batch_and_test_set_without_outliers(tmp_path, capsys):
    flags = make_training_flags(tmp_path, labeled_count=1)
    metrics = run_training(*flags, "--batch-size", 64, "--test", tmp_path / "labeled", tmp_path / "run")
    assert (metrics["accuracy"], metrics["auroc"], metrics["threshold"]) == (1, None, None)
    assert "no outliers" in metrics["auroc_reason"]
    assert "needs 19" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--steps 0", "--steps must be at least 1"),
        ("--lr nan", "--lr"),
        ("--method magic", "--method must be one of"),
        ("--method pot --eps 0", "--eps must be above 0"),
        ("--arch vgg", "--arch must be one of"),
        ("--dataset cifar10 --data-dir nowhere", "nowhere does not exist"),
        ("--dataset cifar10 --data-dir .", "neither train/ and test/"),
        ("--dataset imagenet30", "needs --data-dir"),
        ("--labeled .", "both --labeled and --unlabeled"),
        ("--labeled here --unlabeled there", "here does not exist"),
        ("--labeled . --unlabeled . --known 1 2", "--known is for the presets"),
        ("--labels-per-class 5000", "training images"),
        ("--known 1 x", "no class 'x'"),
        ("--config missing.toml", "missing.toml does not exist"),
        ("--config typo.toml", "unknown option 'step'"),
        ("--config type.toml", "type.toml cannot be used (steps: Input should be a valid integer)"),
        ("--config range.toml", "--steps must be at least 1"),
        ("--config invalid.toml", "invalid.toml is not a TOML file"),
    ],
)
def test_train_command_rejects_invalid_options_in_one_line(tmp_path, monkeypatch, capsys, flags, expected_message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"typo": "step = 3", "type": 'steps = "3"', "range": "steps = 0", "invalid": "steps 3"}.items():
        (tmp_path / f"{name}.toml").write_text(text)
    assert expected_message in capture_cli_error(train.main, capsys, *flags.split())
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "status", "expected_message"),
    [("--stpes 3", 2, "--stpes"), ("--steps many", 2, "--steps"), ("--help", 0, "--no-flip")],
)
def test_train_command_parser_names_flag(capsys, flags, status, expected_message):
    with pytest.raises(SystemExit) as exit_info:
        train.main(flags.split())
    assert exit_info.value.code == status
    assert expected_message in "".join(capsys.readouterr())


def test_train_command_flags_override_config_file(tmp_path):
    file = tmp_path / "c.toml"
    file.write_text('\ufeffsteps = 7\r\nlabels-per-class = 3\nlr = 1\nflip = true\nknown = [1, 2]\nout = "run"')
    arguments = ["--config", str(file), "--steps", "9", "--no-flip", "--compile"]
    flags = parse_options(train.Options, "train", arguments).to_config()
    assert merge_config_file(flags) == Config(
        steps=9,
        labels_per_class=3,
        lr=1.0,
        flip=False,
        compile=True,
        known=("1", "2"),
        out=tmp_path / "run",
        config=file,
    )
