"""Measures `sdm-fast review` through its running server, in Chromium: `python -m bench.review [LARGE_COUNT]`.

The start is measured on generated photos with the default backbone, whose weights must be cached. The answers and the
scrolling use the synthetic features of `bench.review_server`. LARGE_COUNT is 1,000,000 by default, which needs 8 GB of
free space in the cache directory.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

from bench.environment import describe_machine
from bench.own_data import write_photos
from sdm_fast.data.cache.paths import get_store_directory

PHOTO_COUNT = 2000
SMALL_COUNT = 10_000
SCROLL_COUNT = 100_000
CLASS_COUNT = 12  # The class of a synthetic image is its index modulo this.
ANSWER_COUNT = 20
SECONDS_BETWEEN_ANSWERS = 0.5
TIMEOUT_MS = 900_000
SCROLL_SPEEDS = {"wheel": 40, "fling": 400, "scrollbar drag": 20_000}  # in pixels per frame
FRAME_COUNT = 150

# Resolves to the milliseconds from the key press that submits the picker until the next suggestion is in the DOM.
ANSWER_SCRIPT = """() => {
    window.answerTime = new Promise(resolve => addEventListener("keydown", () => {
        const start = performance.now();
        const observer = new MutationObserver(() => resolve(performance.now() - start));
        observer.observe(document.querySelector(".stage"), {childList: true});
    }, {once: true, capture: true}));
}"""
# Resolves to the milliseconds between consecutive frames.
SCROLL_SCRIPT = """async ([speed, frameCount]) => {
    const times = [];
    for (let frame = 0; frame <= frameCount; frame++) {
        times.push(await new Promise(requestAnimationFrame));
        document.querySelector(".grid").scrollTop += speed;
    }
    return times.slice(1).map((time, index) => time - times[index]);
}"""


@contextlib.contextmanager
def start_server(root: Path, *arguments: object) -> Generator[str]:
    """Run ``python -m *arguments`` with a new project and an empty cache, and yield the URL that it prints."""
    with tempfile.TemporaryDirectory(dir=root) as directory:
        command = [sys.executable, "-m", *map(str, arguments), "--no-browser", "--project", f"{directory}/project"]
        environment = os.environ | {"SDM_FAST_CACHE": f"{directory}/cache"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                assert process.stdout
                yield process.stdout.readline().strip()
            finally:
                process.terminate()


def measure_start(page: Page, root: Path, photos: Path) -> None:
    start_time = time.perf_counter()
    with start_server(root, "sdm_fast", "review", photos) as url:
        page.goto(url)
        page.locator(".query-card img.is-loaded").nth(7).wait_for()
        image_seconds = time.perf_counter() - start_time
        page.locator(".activity", has_text="Analyzing").wait_for()
        feature_seconds = time.perf_counter() - start_time
    print(f"{PHOTO_COUNT:,} new photos: first images at {image_seconds:.1f} s, features at {feature_seconds:.1f} s")


def open_when_loaded(page: Page, url: str) -> None:
    """Open ``url`` once the features are complete."""
    page.goto(url)
    page.locator(".activity[data-phase=idle]").wait_for()
    page.reload()
    page.locator(".page:not([aria-busy=true]) .tile img").first.wait_for()


def measure_answers(page: Page, root: Path, photos: Path, count: int) -> None:
    """Answer each suggestion with the class of its first image, while the model refits in the background."""
    with start_server(root, "bench.review_server", photos, count) as url:
        open_when_loaded(page, url)
        seconds = []
        for _ in range(ANSWER_COUNT):
            index = int(page.locator(".stage .tile").first.get_attribute("data-image") or 0)
            page.keyboard.press("c")
            page.get_by_role("combobox").fill(f"class {index % CLASS_COUNT:02}")
            page.evaluate(ANSWER_SCRIPT)
            page.keyboard.press("Enter")
            seconds.append(page.evaluate("answerTime") / 1000)
            time.sleep(SECONDS_BETWEEN_ANSWERS)
        assert page.locator(".banner:visible").count() == 0
    summary = f"median {np.median(seconds):.2f} s, maximum {max(seconds):.2f} s"
    print(f"{count:,} synthetic features, from an answer to fresh suggestions: {summary}")


def measure_scrolling(page: Page, root: Path, photos: Path, count: int) -> None:
    with start_server(root, "bench.review_server", photos, count) as url:
        open_when_loaded(page, f"{url}#all")
        for name, speed in SCROLL_SPEEDS.items():
            median, slow = np.percentile(page.evaluate(SCROLL_SCRIPT, [speed, FRAME_COUNT]), [50, 95])
            summary = f"median {median:.0f} ms, 95th percentile {slow:.0f} ms"
            print(f"{count:,} images, frame time of a {name} at {speed:,} px per frame: {summary}")


def main() -> None:
    print(f"On {describe_machine()}.")
    large_count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory(dir=get_store_directory().parent) as directory, sync_playwright() as playwright:
        root = Path(directory)
        photos = write_photos(root / "photos", PHOTO_COUNT, 640, 480)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(TIMEOUT_MS)
        measure_start(page, root, photos)
        measure_answers(page, root, photos, min(SMALL_COUNT, large_count))
        measure_scrolling(page, root, photos, min(SCROLL_COUNT, large_count))
        if large_count > SMALL_COUNT:
            measure_answers(page, root, photos, large_count)


if __name__ == "__main__":
    main()
