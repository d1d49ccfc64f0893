"""Drive the review page or a report through its UI, in the system's Chromium."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.environment import skip_or_fail_in_ci

TIMEOUT_MS = 30_000
LAPTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


@contextlib.contextmanager
def launch_chromium():
    executable = shutil.which("chromium")
    if not executable:
        skip_or_fail_in_ci("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


class PageDriver:
    """The page object of the front end at ``url``. `page` is the underlying Playwright page."""

    def __init__(self, context, url):
        self.errors = []  # script errors, content security policy violations, alerts and external requests
        self._allowed_prefixes = ("data:", url.partition("#")[0])
        self.page = context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", self._record_message)
        self.page.on("dialog", lambda dialog: self.errors.append(dialog.message) or dialog.dismiss())
        self.page.on("request", self._record_request)
        self.page.goto(url)
        self.wait_until_ready()

    def _record_message(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)

    def _record_request(self, request):
        if not request.url.startswith(self._allowed_prefixes):
            self.errors.append(f"requested {request.url}")

    def wait_until_ready(self):
        """Wait until no edit is pending, and the page has its contents."""
        self.page.wait_for_function(
            """() => document.querySelector(".page:not([aria-busy=true])")
                && document.querySelector(".status")?.textContent !== "Saving…"
                && [...document.querySelectorAll(".tile")].every(element => element.tile)"""
        )

    def get_link(self, title):
        return self.page.locator("#sidebar a").filter(has=self.page.get_by_text(title, exact=True)).first

    def open_link(self, title):
        self.get_link(title).click()
        expect(self.get_link(title)).to_have_attribute("aria-current", "page")
        self.wait_until_ready()

    def get_tile(self, name):
        return self.page.get_by_title(name, exact=True)

    def get_tile_names(self, selector=".tile"):
        """Return the names of the tiles in the DOM, in display order."""
        return self.page.locator(selector).evaluate_all(
            "tiles => tiles.sort((first, other) => first.position - other.position).map(tile => tile.title)"
        )

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_ready()

    def pick_class(self, name, key="c"):
        """Open the picker with ``key``, and enter ``name``."""
        self.press_keys(key)
        self.page.get_by_role("combobox", name="Class").fill(name)
        self.press_keys("Enter")

    def find_broken_images(self):
        """Return the alt text of each image that the browser cannot decode."""
        return self.page.locator("img[src]").evaluate_all(
            """async images => {
                const getFailure = image => image.decode().then(() => [], () => image.alt);
                return (await Promise.all(images.map(getFailure))).flat();
            }"""
        )

    def has_horizontal_overflow(self):
        return self.page.evaluate("document.body.scrollWidth") > self.page.viewport_size["width"]


@contextlib.contextmanager
def open_page(browser, url, device=LAPTOP):
    """Open ``url`` in a new browser context, and assert on exit that the page raised no errors."""
    expect.set_options(timeout=TIMEOUT_MS)
    with browser.new_context(offline=url.startswith("file:"), **device) as context:
        context.set_default_timeout(TIMEOUT_MS)
        driver = PageDriver(context, url)
        yield driver
        assert driver.errors == []
