import contextlib

import pytest

from sdm_fast import ReviewSession
from tests.review.browser import LAPTOP, launch_chromium, open_page
from tests.review.support import serve_session, write_pool


@pytest.fixture(scope="package")
def pool(tmp_path_factory):
    """Return a pool of 80 images. Tests must not modify it."""
    return write_pool(tmp_path_factory.mktemp("review") / "insects")


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def open_session(pool, project, tiny_timm):
    """Provide a function that opens a session, by default on ``pool`` and ``project``."""
    return lambda images=pool, labeled=None, directory=project: ReviewSession(images, labeled, directory, **tiny_timm)


@pytest.fixture
def start_server(pool, project, tiny_timm):
    """Provide a function that serves a pool on ``project``, and returns the `ServerClient`."""
    with contextlib.ExitStack() as stack:
        yield lambda images=pool: stack.enter_context(serve_session(images, None, project, **tiny_timm))


@pytest.fixture(scope="package")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def load_page(browser):
    """Provide a function that opens a URL and returns its `PageDriver`."""
    with contextlib.ExitStack() as stack:
        yield lambda url, device=LAPTOP: stack.enter_context(open_page(browser, url, device))
