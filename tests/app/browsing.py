"""A visitor of the studio, as the browser tests drive one."""

import os
from pathlib import Path
from urllib.parse import urlencode

from app import links

IDLE = """() => {
    const app = document.querySelector('[data-testid="stApp"]');
    const busy = document.querySelector('[data-testid="stSkeleton"], [data-stale="true"]');
    return app?.dataset.testScriptState === "notRunning" && document.querySelector("h1") && !busy;
}"""


class Visitor:
    """`page` is Playwright's."""

    def __init__(self, browser, url, size=(1440, 900), dark=False):
        viewport = dict(zip(("width", "height"), size, strict=True))
        context = browser.new_context(viewport=viewport, color_scheme="dark" if dark else "light")
        context.set_default_timeout(45_000)
        self.url, self.page, self.script_errors = url, context.new_page(), []
        self.page.on("pageerror", lambda error: self.script_errors.append(str(error)))

    def open(self, page="", work=None, **parameters):
        query = urlencode((links.to_parameters(work) if work else {}) | parameters)
        self.page.goto(f"{self.url}/{'' if page == 'define' else page}?{query}")
        return self.settle()

    def settle(self):
        """Waits until the page has run, and asserts that it did so with no exception."""
        self.page.wait_for_timeout(150)
        self.page.wait_for_function(IDLE)
        assert self.page.get_by_test_id("stException").count() == 0
        return self

    def go(self, title):
        """By the navigation bar, so that the visit goes on."""
        self.page.get_by_test_id("stTopNavLink").filter(has_text=title, visible=True).first.click()
        self.page.get_by_role("heading", name=title, exact=True, level=1).wait_for()
        return self.settle()

    def editor(self, label):
        return self.page.get_by_role("textbox", name=label, exact=True)

    def listing(self, label):
        return self.page.get_by_role("region", name=label, exact=True)

    def type(self, label, text):
        self.editor(label).fill(text)
        self.editor(label).press("Control+Enter")
        return self.settle()

    def press(self, label):
        self.page.get_by_role("button", name=label).filter(visible=True).first.click()
        return self.settle()

    def choose(self, label, option):
        """In a select box."""
        box = self.page.get_by_role("combobox", name=label).first
        box.click()
        box.fill(option)
        self.page.get_by_role("option", name=option).first.click()
        return self.settle()

    def enter(self, label, value):
        """In a text or number input."""
        box = self.page.locator(f'input[aria-label="{label}"]')
        box.fill(value)
        box.press("Enter")
        return self.settle()

    def tab(self, label):
        self.page.get_by_role("tab", name=label).click()
        return self.settle()

    def download(self, label):
        with self.page.expect_download() as download:
            self.page.get_by_role("button", name=label).first.click()
        return download.value

    def screenshot(self, name):
        if folder := os.environ.get("NAUTILUS_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))
