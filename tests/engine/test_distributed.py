"""Distributed training with two real processes, on gloo over the loopback interface."""

import os
import signal
import sys
import time

import pytest
import torch

from sdm_fast.runs import checkpoint, logs
from tests.engine.distributed_worker import compute_losses_and_gradients
from tests.models.support import install_tiny_default_backbone
from tests.support import (
    assert_same_weights,
    format_flags,
    get_worker_pids,
    load_checkpoint_tensors,
    run_training,
    start_torchrun,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_train_step_on_two_ranks_matches_single_process_losses_and_gradients(tmp_path):
    assert start_torchrun("tests.engine.distributed_worker", tmp_path).wait(300) == 0
    expected = compute_losses_and_gradients()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_tune_on_two_ranks_matches_single_process_weights(training_flags, tiny_timm, tmp_path):
    flags = [*training_flags, *format_flags(tiny_timm), "--precision", "fp32", "--optimizer", "sgd", "--lr", 0.01]
    assert start_torchrun("sdm_fast.train", *flags, "--out", tmp_path / "two").wait(200) == 0
    run_training(*flags, tmp_path / "one")
    torch.testing.assert_close(
        load_checkpoint_tensors(tmp_path / "two"), load_checkpoint_tensors(tmp_path / "one"), rtol=1e-3, atol=1e-4
    )
    assert checkpoint.load_tensor_file(tmp_path / "two/model.safetensors").header.has_open_set_head


@pytest.mark.slow
def test_attention_tune_on_two_ranks_matches_single_process_weights(training_flags, tmp_path, monkeypatch):
    flags = [*training_flags, "--arch", "clip-dinov2", "--image-size", 32, "--optimizer", "sgd", "--lr", 1e-3]
    assert start_torchrun("tests.engine.tiny_backbone_worker", *flags, "--out", tmp_path / "two").wait(200) == 0
    run_training(
        *flags, "--weights", install_tiny_default_backbone(monkeypatch, tmp_path / "weights"), tmp_path / "one"
    )
    torch.testing.assert_close(
        load_checkpoint_tensors(tmp_path / "two"), load_checkpoint_tensors(tmp_path / "one"), rtol=1e-3, atol=1e-4
    )


def test_trainer_resumes_exactly_after_rank_is_killed(training_flags, tmp_path):
    flags = ["sdm_fast.train", *training_flags, "--method", "sdm-bank", "--steps", 24, "--checkpoint-every", 0, "--out"]
    interrupted = tmp_path / "interrupted"
    with start_torchrun(*flags, interrupted) as launcher:
        while not (interrupted / "checkpoint.safetensors").exists():
            assert launcher.poll() is None
            time.sleep(0.005)
        os.kill(get_worker_pids(launcher)[-1], signal.SIGKILL)
    assert launcher.returncode != 0
    assert 0 < checkpoint.load_tensor_file(interrupted / "checkpoint.safetensors").header.step < 24
    assert (
        start_torchrun(*flags, interrupted).wait(200)
        == start_torchrun(*flags, tmp_path / "uninterrupted").wait(200)
        == 0
    )
    assert_same_weights(interrupted, tmp_path / "uninterrupted")
    assert [record["step"] for record in logs.read_log(interrupted / "log.jsonl")] == [*range(1, 25), 24]
