"""Read and write options as TOML."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from sdm_fast.config.options import OPTION_FIELDS, Config
from sdm_fast.errors import InputError
from sdm_fast.utils.paths import get_relative_path
from sdm_fast.utils.serialization import parse_json, to_json_dict


def parse_config(values: Mapping[str, object], source: Path = Path("the config")) -> Config:
    """Validate values decoded from TOML or JSON against the options' types and ranges. Errors name ``source``."""
    options = {name.replace("-", "_"): value for name, value in values.items()}
    for name in options:
        if name not in OPTION_FIELDS:
            raise InputError(f"{source}: unknown option {name!r}")
    known = options.get("known")
    if isinstance(known, list):  # Classes may be specified by index.
        options["known"] = [str(name) for name in known]
    return parse_json(Config, json.dumps(options, default=str), source)


def resolve_relative_path(directory: Path, path: Path) -> Path:
    """Interpret ``path`` relative to ``directory``. The result is a relative path if both arguments are."""
    joined_path = directory / path.expanduser()
    if ".." not in joined_path.parts:
        return joined_path
    real_path = joined_path.resolve()
    return real_path if joined_path.is_absolute() else Path(get_relative_path(real_path))


def read_config(path: Path) -> Config:
    """Read a TOML file. Relative paths in it are interpreted relative to its directory."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file in the UTF-8 encoding: {error}") from None
    return parse_config(values, path).map_paths(lambda option_path: resolve_relative_path(path.parent, option_path))


def render_config(config: Config, resolved_values: Mapping[str, object]) -> str:
    """Render the explicit options as TOML, followed by the other options in ``resolved_values`` as comments."""
    options = to_json_dict(config)
    unset_names = OPTION_FIELDS.keys() - options.keys()
    defaults = {name: value for name, value in resolved_values.items() if name in unset_names}
    lines = [
        "# The options that were set explicitly. Paths are relative to this file's directory.",
        "# They can name directories above the data, so check them before you share this file.",
        *tomli_w.dumps(options).splitlines(),
        "",
        "# The defaults that this run used. Uncomment a line to pin its value in another run.",
        *(f"# {line}" for line in tomli_w.dumps(defaults).splitlines()),
    ]
    return "\n".join(lines) + "\n"
