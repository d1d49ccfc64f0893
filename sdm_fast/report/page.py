"""Build the HTML document of the front end, which the review server and the static report share."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping
from pathlib import Path

ASSET_DIRECTORY = Path(__file__).parents[1] / "review" / "web"
BASE_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'"
_REPORT_STYLES = ("base.css", "layout.css", "tiles.css", "overview.css")
_SERVER_STYLES = (*_REPORT_STYLES, "editing.css")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)


def _read_asset(name: str) -> str:
    return (ASSET_DIRECTORY / name).read_text("utf-8")


def _bundle_modules(name: str, visited: set[str]) -> str:
    """Concatenate the ES module ``name`` after its imports. Their top-level names must be distinct."""
    if name in visited:
        return ""
    visited.add(name)
    source = _read_asset(name)
    dependencies = "".join(_bundle_modules(dependency, visited) for dependency in _IMPORT.findall(source))
    return dependencies + _EXPORT.sub("", _IMPORT.sub("", source))


def _format_hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _render_document(title: str, head: str) -> str:
    title = html.escape(title.encode(errors="replace").decode())  # A file name may not be valid UTF-8.
    return _read_asset("index.html").replace("<!-- head -->", f"<title>{title}</title>\n{head}")


def render_server_page(title: str) -> str:
    """Return the document that loads the live front end from the server."""
    links = [f'<link rel="stylesheet" href="static/{name}">' for name in _SERVER_STYLES]
    return _render_document(title, "\n".join([*links, '<script type="module" src="static/live_main.js"></script>']))


def render_static_page(title: str, data: Mapping[str, object]) -> str:
    """Return one document with the read-only front end and the JSON ``data``. Its policy blocks every request."""
    script = _bundle_modules("report_main.js", set())
    style = "".join(map(_read_asset, _REPORT_STYLES))
    sources = f"img-src data:; script-src {_format_hash_source(script)}; style-src {_format_hash_source(style)}"
    encoded_data = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{BASE_POLICY}; {sources}">',
        f"<style>{style}</style>",
        f'<script type="application/json" id="data">{encoded_data}</script>',
        f'<script type="module">{script}</script>',
    )
    return _render_document(title, "\n".join(head))
