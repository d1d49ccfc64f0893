"""Generated pools, and a client of the review server."""

import contextlib
import csv
import errno
import http.client
import json
import os
import time
import urllib.parse
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from sdm_fast import ReviewSession
from sdm_fast.review.server.runner import ReviewServer, open_listener

CLASSES = ("ant", "bee", "cat")
CLASS_SIZE = 20
TIMEOUT_SECONDS = 120
HOSTILE_NAMES = ("<img src=x onerror=alert(1)>", '=1+1;"a",b', "<!--<script>", "__proto__", "[1]", "NA", "a#b%2F?")
_COLORS = {"ant": (200, 50, 50), "bee": (50, 200, 50), "cat": (50, 50, 200), "odd": (210, 210, 210)}


def write_pool(directory, seed=0, class_size=CLASS_SIZE):
    """Write ``<class>/<number>.png`` for `CLASSES` and "odd". The images of a class have similar colors."""
    generator = np.random.default_rng(seed)
    for name, color in _COLORS.items():
        (directory / name).mkdir(parents=True)
        for number in range(class_size):
            blocks = (color + generator.integers(-40, 40, (3, 4, 3))).astype(np.uint8)
            Image.fromarray(blocks).resize((48, 36), Image.Resampling.NEAREST).save(
                directory / name / f"{number:02}.png"
            )
    return directory


def list_true_labels(pool, count=5):
    """Return the labels of the first ``count`` images of each of `CLASSES`."""
    return {str(pool / name / f"{number:02}.png"): name for name in CLASSES for number in range(count)}


def read_project_rows(project_directory):
    """Parse labels.csv with the standard library, independently of the package's reader."""
    path = project_directory / "labels.csv"
    if not path.exists():
        return []
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


def read_saved_labels(project_directory):
    """Return the nonempty labels on disk by ``<directory>/<file name>``."""
    rows = read_project_rows(project_directory)
    return {"/".join(Path(row["path"]).parts[-2:]): row["label"] for row in rows if row["label"]}


def wait_until(condition):
    """Return the first truthy result of ``condition``."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def fill_disk():
    """Return a context in which a written file cannot be flushed to disk."""
    return mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))


class ServerClient:
    """Sends requests to the server at ``url``, which the test has started."""

    def __init__(self, url):
        self.url = url
        self.address = urllib.parse.urlsplit(url)

    def send_request(self, path, body=None, headers=None):
        """Return the status, headers and body. A relative ``path`` starts at the token."""
        connection = http.client.HTTPConnection(self.address.netloc, timeout=TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            target = path if path.startswith("/") else self.address.path + path
            connection.request("GET" if body is None else "POST", target, body, headers or {})
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def call_api(self, method, expected_status=200, **parameters):
        status, _, body = self.send_request(f"api/{method}", json.dumps(parameters))
        assert status == expected_status, body
        return json.loads(body)

    def wait_until_idle(self):
        """Return the state once the features, the bursts and the model are current."""

        def get_idle_state():
            state = self.call_api("get_state")
            assert state["progress"]["error"] is None
            return state["progress"]["hasBursts"] and not state["progress"]["isFitting"] and state

        return wait_until(get_idle_state)

    def list_tiles(self, kind, value="", **parameters):
        view = self.call_api("open_view", kind=kind, value=str(value), **parameters)
        return self.call_api("get_tiles", view=view["id"], start=0, count=500)


@contextlib.contextmanager
def serve_session(*arguments, **options):
    """Serve a background session in this process, and yield its client once it is idle."""
    session = ReviewSession(*arguments, **options, background=True)
    with open_listener(0) as listener, contextlib.closing(session):
        server = ReviewServer(session, listener)
        try:
            client = ServerClient(server.url)
            client.session = session
            client.wait_until_idle()
            yield client
        finally:
            server.stop_serving()
