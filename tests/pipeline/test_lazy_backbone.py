"""A repeated job needs no backbone, and never gets the features of other weights or options."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from sdm_fast import InputError
from sdm_fast.cli import predict, score
from sdm_fast.data.cache import file_index
from sdm_fast.data.cache.row_store import list_stores
from sdm_fast.data.listing import find_images
from sdm_fast.data.loading import list_unlabeled_files
from sdm_fast.pipeline import lazy_backbone
from sdm_fast.pipeline.embedding import create_decoder
from sdm_fast.pipeline.feature_cache import get_cached_mask
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.lazy_backbone import LazyBackbone
from tests.support import call_main, format_flags, make_training_flags, write_class_directories

ARCH = "timm/test_resnet"
CPU = torch.device("cpu")
SLOW_IMPORTS = {"huggingface_hub", "matplotlib", "pandas", "sklearn", "timm", "torch._dynamo", "torchvision"}
# The tiny architecture stands in for a named backbone, whose name is checked without timm.
CACHED_SCORE_SCRIPT = """
import json, sys
from sdm_fast.__main__ import main
from sdm_fast.models import timm_networks

timm_networks.is_registered = lambda name: True
main()
print(json.dumps(list(sys.modules)))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def weights(tiny_timm, tmp_path):
    return shutil.copy(tiny_timm["weights"], tmp_path / "weights.safetensors")


@pytest.fixture
def pool(tmp_path):
    return write_class_directories(tmp_path / "pool", ["ant", "bee"], 3)


def run_job(pool, weights, image_size=32, precision="fp32"):
    """Return the ``Features`` of ``pool``, and whether the network was built."""
    backbone = LazyBackbone(ARCH, image_size, weights, CPU, precision)
    (extracted,), _ = extract_features(backbone, [list_unlabeled_files(pool)], create_decoder(ARCH, image_size))
    return extracted, backbone.is_loaded


def overwrite_weights(path):
    """Change the weights in place, and keep the file's inode, size and modification time."""
    status = path.stat()
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save(tensors | {"conv1.0.weight": -tensors["conv1.0.weight"]}))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def test_lazy_backbone_is_built_only_for_uncached_readable_files(pool, weights):
    (pool / "truncated.png").write_bytes((pool / "ant/0.png").read_bytes()[:200])
    first, was_built = run_job(pool, weights)
    assert was_built
    second, was_built = run_job(pool, shutil.copy(weights, weights.with_stem("copy")))
    assert not was_built
    np.testing.assert_array_equal(second.features, first.features)
    assert second.skipped == first.skipped != {}

    write_class_directories(pool, ["cat"], 1, seed=1)
    index = file_index.scan_files(find_images(pool))
    is_cached = get_cached_mask(LazyBackbone(ARCH, 32, weights, CPU, "fp32"), index, create_decoder(ARCH, 32))
    assert is_cached.tolist() == [path in first.paths for path in index.paths]
    third, was_built = run_job(pool, weights)
    assert was_built
    np.testing.assert_array_equal(third.features[:6], first.features)


@pytest.mark.parametrize("min_trusted_age", [0, 60])
def test_lazy_backbone_detects_overwritten_weights(pool, weights, monkeypatch, min_trusted_age):
    monkeypatch.setattr(file_index, "MIN_TRUSTED_AGE_SECONDS", min_trusted_age)
    before, _ = run_job(pool, weights)
    overwrite_weights(weights)
    assert not np.allclose(run_job(pool, weights)[0].features, before.features, atol=1e-4)


def test_lazy_backbone_rejects_weights_that_change_before_loading(weights):
    backbone = LazyBackbone(ARCH, 32, weights, CPU)
    overwrite_weights(weights)
    for load in (backbone.load, backbone.load_float32):
        with pytest.raises(InputError, match="changed while"):
            load()


def test_lazy_backbone_is_built_again_for_other_options_or_code(pool, weights, monkeypatch):
    run_job(pool, weights)
    assert run_job(pool, weights, image_size=48)[1]
    assert run_job(pool, weights, precision="bf16")[1]
    monkeypatch.setattr(lazy_backbone, "_get_code_version", list)
    assert run_job(pool, weights)[1]


def test_lazy_backbone_has_no_recipe_for_unpinned_hub_weights():
    assert LazyBackbone(ARCH, 32, None, CPU)._get_recipe_keys() is None
    assert LazyBackbone("clip-dinov2", 224, None, CPU)._get_recipe_keys() is not None


def test_cached_score_imports_no_slow_library_and_shares_features_with_predict(tmp_path, tiny_timm):
    flags = [*make_training_flags(tmp_path)[:6], *format_flags(tiny_timm), "--output"]
    call_main(score.main, *flags, tmp_path / "first.csv", "--save", tmp_path / "run")
    command = [sys.executable, "-c", CACHED_SCORE_SCRIPT, "score", *map(str, flags), tmp_path / "second.csv"]
    modules = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    assert SLOW_IMPORTS.isdisjoint(modules), SLOW_IMPORTS.intersection(modules)
    assert (tmp_path / "second.csv").read_text() == (tmp_path / "first.csv").read_text()

    call_main(predict.main, tmp_path / "run", tmp_path / "pool", "--output", tmp_path / "new.csv")
    assert sum(store.name.startswith("features") for store in list_stores()) == 1
