"""Runs that released versions wrote load completely, predict the same scores, and resume."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from sdm_fast import InputError, Predictor
from sdm_fast.cli import evaluate, train
from sdm_fast.openset.migrations import LEGACY_KEY_MAP
from sdm_fast.pipeline.model import load_float32_model
from sdm_fast.runs import defaults
from sdm_fast.runs.checkpoint import load_tensor_file
from sdm_fast.runs.migrations import FORMAT_VERSION
from tests.engine.support import forbid_training, patch_before_step
from tests.runs import make_format_1_2_runs, make_format_3_runs, released_runs
from tests.runs.released_runs import FORMAT_1_2_ARCHIVE, FORMAT_3_ARCHIVE, INTERRUPT_STEP
from tests.support import (
    call_main,
    capture_cli_error,
    load_checkpoint_tensors,
    read_csv_rows,
    remove_flag,
    run_training,
    snapshot_directory,
)

RUNS = make_format_1_2_runs.RUNS | make_format_3_runs.RUNS
INTERRUPTED_RUNS = [name for name, (_, _, is_interrupted) in RUNS.items() if is_interrupted]
FINISHED_RUNS = [name for name in RUNS if name.endswith("finished")]


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for archive_path in (FORMAT_1_2_ARCHIVE, FORMAT_3_ARCHIVE):
        released_runs.extract_archive(archive_path, directory)
    return directory


@pytest.fixture
def expected(extracted_directory, tmp_path, monkeypatch):
    """Change to a copy of the runs, and return what the releases recorded for each run."""
    shutil.copytree(extracted_directory, tmp_path, dirs_exist_ok=True)
    released_runs.replace_root_placeholder(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text()) | json.loads(Path("expected-format-3.json").read_text())


@pytest.fixture
def changed_defaults(monkeypatch):
    for name, value in {"lr": 0.5, "momentum": 0.1, "keep": 0.5, "seed": 9, "method": "pot", "ema": 0.5}.items():
        monkeypatch.setitem(defaults.PAPER_DEFAULTS, name, value)


def assert_renamed_only(stored_tensors, migrated_tensors):
    """Assert that both dictionaries contain the same multiset of tensors, whatever their keys."""

    def get_sorted_contents(tensors):
        return sorted((str(tensor.dtype), tensor.shape, tensor.numpy().tobytes()) for tensor in tensors.values())

    assert get_sorted_contents(stored_tensors) == get_sorted_contents(migrated_tensors)


@pytest.mark.parametrize("name", RUNS)
def test_predictor_matches_released_predictions(expected, name):
    rows = Predictor(name, precision="fp32").predict("test")
    for row, (path, label, confidence, score, is_outlier) in zip(rows, expected[name]["predictions"], strict=True):
        assert (row.path, row.label, row.is_outlier) == (path, label, is_outlier)
        assert (row.confidence, row.inlier_score) == pytest.approx((confidence, score), abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_load_model_restores_every_stored_tensor(expected, name):
    path = Path(name, "model.safetensors")
    tensor_file = load_tensor_file(path)
    with safetensors.safe_open(path, "pt") as file:
        stored_header = json.loads(file.metadata()["sdm_fast"])
    assert tensor_file.format_version == stored_header["format"] < FORMAT_VERSION
    stored, migrated = safetensors.torch.load_file(path), dict(tensor_file.tensors)
    if name.startswith(("3-score", "3-tune")):  # The head also gains tensors, and zero columns in three others.
        head_keys = {
            "labeled.fingerprints": "labeled.fingerprints",
            "labeled.labels": "labeled.labels",
        } | LEGACY_KEY_MAP
        for old_key, new_key in head_keys.items():
            old, new = stored.pop(f"ranker.{old_key}"), migrated[f"head.{new_key}"]
            padding = (0, new.shape[-1] - old.shape[-1]) if old.ndim else ()
            assert torch.equal(torch.nn.functional.pad(old, padding), new), new_key
        migrated = {key: tensor for key, tensor in migrated.items() if not key.startswith("head.")}
    assert_renamed_only(stored, migrated)
    model, header = load_float32_model(Path(name), torch.device("cpu"))
    state = model.state_dict()
    for key, tensor in tensor_file.tensors.items():
        assert torch.equal(state[key], tensor), key
    decoder = header.model_spec.settings.decoding
    assert decoder.version == (3 if name[0] == "3" and name != "3-resumed-mtcf" else 2)
    assert decoder.resize_mode == "center_crop"
    assert header.model_spec.settings.legacy_labels
    assert header.has_open_set_head == name.startswith(("3-score", "3-tune"))
    assert header.train_seconds == stored_header.get("seconds", 0)
    assert header.fall_back == stored_header.get("fall_back")


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_resume_restores_every_checkpoint_tensor(expected, name, monkeypatch):
    migrated_tensors = load_tensor_file(Path(name, "checkpoint.safetensors")).tensors
    assert_renamed_only(load_checkpoint_tensors(Path(name)), migrated_tensors)
    restored = {}

    def capture_state_and_raise(train_step):
        restored.update({key: tensor.flatten() for key, tensor in train_step.state_dict().items()})
        raise RuntimeError("stopped")

    patch_before_step(monkeypatch, expected[name].get("interrupt_step", INTERRUPT_STEP), capture_state_and_raise)
    with pytest.raises(RuntimeError, match="stopped"):
        run_training(*expected[name]["flags"], Path(name))
    for key, tensor in migrated_tensors.items():
        if not key.startswith("frozen."):  # These are not part of the step; the test of resumed weights covers them.
            # In format 1 sdm-bank had fewer parameters, so its flat buffers were shorter.
            assert torch.equal(restored[key][: tensor.numel()], tensor.flatten()), key
    if name == "1-sdm-bank":
        assert restored["model.gate"] == restored["ema.gate"] == 1


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_resume_reaches_released_weights_despite_changed_defaults(expected, name, changed_defaults):
    flags = expected[name]["flags"]
    initial_tensors = load_checkpoint_tensors(Path(name))
    metrics = run_training(*flags, Path(name))
    expected_metrics = expected[name]["final_metrics"]
    assert (metrics["steps"], metrics["calibration_images"]) == (12, expected_metrics["calibration_images"])

    final_tensors = load_checkpoint_tensors(Path(name))
    for key in filter(lambda key: key.startswith("frozen."), initial_tensors):
        # A frozen parameter is now stored once, as part of the trained model.
        final_key = key if key in final_tensors else key.replace("frozen.", "model.backbone.", 1)
        assert torch.equal(final_tensors[final_key], initial_tensors[key]), key
    if name.startswith("3"):
        assert expected[name]["final_tensors"]
        for key, expected_tensor in expected[name]["final_tensors"].items():
            np.testing.assert_allclose(final_tensors[key], expected_tensor, atol=1e-5, err_msg=key)
    elif name != "1-sdm-bank":  # That run resumes with the second head of format 2, so its weights differ.
        classifier = safetensors.torch.load_file(f"{name}/model.safetensors")["classifier.weight"]
        np.testing.assert_allclose(classifier, expected[name]["final_classifier"], atol=1e-5)
    # The threshold of tune comes from features in the CPU's fastest dtype, so it depends on the machine.
    if name not in ("1-sdm-bank", "3-tune"):
        assert metrics["threshold"] == pytest.approx(expected_metrics["threshold"], abs=1e-5)

    assert json.loads(Path(name, "run.json").read_text())["format"] == FORMAT_VERSION
    assert load_tensor_file(Path(name, "model.safetensors")).format_version == FORMAT_VERSION
    assert load_tensor_file(Path(name, "model.safetensors")).header.model_spec.settings.resize_mode == "center_crop"
    assert run_training(*flags, Path(name)) == metrics


def test_resume_keeps_backbone_that_was_implicit_default(expected):
    manifest_path = Path("3-tune/run.json")
    manifest = json.loads(manifest_path.read_text())
    for name in ("arch", "weights", "image_size"):
        del manifest["given"][name]
    manifest_path.write_text(json.dumps(manifest))
    flags = expected["3-tune"]["flags"]
    for flag in ("--arch", "--weights", "--image-size"):
        flags = remove_flag(flags, flag)
    assert run_training(*flags, Path("3-tune"))["steps"] == 12
    settings = Predictor("3-tune").model_spec.settings
    assert (settings.arch, settings.image_size, settings.resize_mode) == ("timm/test_resnet", 32, "center_crop")


def test_resume_skips_files_that_release_could_not_decode(expected):
    image = Image.open("pool/ant/0.png").rotate(90)
    image.save("pool/no_extension", "JPEG")
    image.save("pool/jpeg_2000.jpg", "JPEG2000")
    assert run_training(*expected["1-sdm"]["flags"], Path("1-sdm"))["steps"] == 12
    assert len(read_csv_rows(Path("1-sdm/skipped.csv"))) == 2
    assert len(Predictor("1-sdm").predict("pool")) == 18


def test_get_default_directory_finds_format_2_run(expected, changed_defaults, capsys):
    directory = Path("runs", expected["2-mtcf"]["default_folder"])
    shutil.copytree("2-mtcf", directory)
    call_main(train.main, *expected["2-mtcf"]["flags"])
    assert f"resuming from step {INTERRUPT_STEP}" in capsys.readouterr().err
    assert list(Path("runs").iterdir()) == [directory]


def test_get_default_directory_finds_format_3_run(expected, changed_defaults, capsys):
    directory = Path("runs/images-sdm-bank-0123abcd")
    shutil.copytree("3-sdm-bank", directory)
    manifest_path = directory / "run.json"
    manifest_path.write_text(manifest_path.read_text().replace('"../', '"../../'))  # The copy is one level deeper.
    call_main(train.main, *expected["3-sdm-bank"]["flags"])
    assert f"resuming from step {INTERRUPT_STEP}" in capsys.readouterr().err
    assert list(Path("runs").iterdir()) == [directory]


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_train_leaves_finished_run_unchanged_and_evaluate_reproduces_metrics(expected, name, monkeypatch, capsys):
    forbid_training(monkeypatch)
    before = snapshot_directory(Path(name))
    metrics = run_training(*expected[name]["flags"], Path(name))
    capsys.readouterr()
    call_main(evaluate.main, name)
    evaluated = json.loads(capsys.readouterr().out)
    assert 0 <= (evaluated.pop("sorted_right") or 0) <= 1  # Formats 1 to 3 did not store it.
    assert evaluated == pytest.approx({key: metrics[key] for key in evaluated})
    assert snapshot_directory(Path(name)) == before


@pytest.mark.parametrize(("name", "lr"), [("1-sdm", 0.05), ("3-tune", 0.001)])
def test_resume_rejects_different_options_or_images(expected, name, lr, capsys):
    flags = [*expected[name]["flags"], "--out", name]
    assert f"--lr {lr}, not 0.1" in capture_cli_error(train.main, capsys, *flags, "--lr", 0.1)
    Path("pool/ant/0.png").unlink()
    assert "other images" in capture_cli_error(train.main, capsys, *flags)


def test_resume_accepts_different_ask(expected):
    run_training(*expected["3-tune"]["flags"], "--ask", 2, Path("3-tune"))
    assert len(read_csv_rows(Path("3-tune/next.csv"))) == 2


@pytest.mark.parametrize("name", ["1-sdm", "3-sdm-bank"])
def test_config_file_of_copied_run_resumes_copy(expected, name):
    shutil.copytree(name, "copy")
    before = snapshot_directory(Path(name))
    call_main(train.main, "--config", "copy/config.toml")
    assert Path("copy/metrics.json").exists()
    assert snapshot_directory(Path(name)) == before


def test_migrate_config_file_ignores_changed_defaults(expected, changed_defaults, monkeypatch):
    monkeypatch.setitem(defaults.PAPER_DEFAULTS, "optimizer", "adamw")
    run_training("--config", "1-sdm/config.toml", "--seed", 1, "--steps", 1, Path("again"))
    settings = json.loads(Path("again/run.json").read_text())["settings"]
    assert (settings["method"], settings["optimizer"], settings["momentum"]) == ("sdm", "sgd", 0.9)


def test_migrate_config_file_drops_legacy_defaults_for_different_method(expected):
    run_training("--config", "1-sdm/config.toml", "--method", "sdm-bank", "--steps", 1, Path("bank"))
    settings = json.loads(Path("bank/run.json").read_text())["settings"]
    assert (settings["tau"], settings["ood_weight"], settings["lr"]) == (0.3, 1.0, 0.05)
    assert "tau" not in tomllib.loads(Path("bank/config.toml").read_text())


@pytest.mark.parametrize(("name", "corrupt_byte"), [("2-finished", b"\xff"), ("3-finished", b"\x01")])
def test_load_tensor_file_detects_corruption_by_nan_or_checksum(expected, name, corrupt_byte):
    path = Path(name, "model.safetensors")
    path.write_bytes(path.read_bytes()[:-4096] + corrupt_byte * 4096)
    with pytest.raises(InputError, match="model.safetensors is damaged"):
        Predictor(name)
