"""Tests that each private torch name in the package is listed, and that the torch requirement has an upper bound."""

import ast
import operator
import tomllib
from pathlib import Path

import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]

# Each exists in the first and last supported torch version. Verify a new name in both, or use a public API.
PRIVATE_NAMES = {
    # The conditions for bypassing the dispatcher in eager mode. bench/dispatch.py measures the gain.
    "torch._C._are_functorch_transforms_active",
    "torch._C._len_torch_dispatch_stack",
    "torch.autograd.forward_ad._current_level",
    # Multi-tensor kernels.
    "torch._foreach_add_",
    "torch._foreach_copy_",
    "torch._foreach_zero_",
    # The base class of all batch norms, and oneDNN's linear layer.
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.ops.mkldnn._linear_pointwise",
}


def iterate_imports(tree):
    """Yields each name that an import binds, and its fully qualified name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, prefix + alias.name) for alias in node.names)


def iterate_qualified_names(tree):
    """Yields the fully qualified name of each import and of each complete attribute chain in a module."""
    imported = dict(iterate_imports(tree))
    yield from imported.values()
    attributes = {node for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for chain in attributes - {node.value for node in attributes}:
        first, _, rest = ast.unparse(chain).partition(".")
        yield f"{imported.get(first, first)}.{rest}"


def is_private_torch_name(name):
    first, *others = name.split(".")
    is_plain_name = all(part.isidentifier() for part in others)
    return first == "torch" and is_plain_name and any(part[0] == "_" and not part.endswith("__") for part in others)


def test_private_torch_names_are_listed_and_exist():
    files = [*ROOT.glob("sdm_fast/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    used = {
        name
        for file in files
        for name in iterate_qualified_names(ast.parse(file.read_text()))
        if is_private_torch_name(name)
    }
    assert used
    assert used <= PRIVATE_NAMES
    for name in PRIVATE_NAMES:
        assert operator.attrgetter(name.removeprefix("torch."))(torch) is not None


def test_torch_requirement_is_bounded_and_includes_installed_version():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (versions,) = [
        requirement.specifier for requirement in map(Requirement, dependencies) if requirement.name == "torch"
    ]
    assert {bound.operator for bound in versions} == {">=", "<"}
    assert versions.contains(torch.__version__, prereleases=True)
