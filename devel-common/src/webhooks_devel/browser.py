"""Chromium, logged in to a live Airflow."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, FrameLocator, expect, sync_playwright

from webhooks_devel.live import PASSWORDS
from webhooks_devel.waiting import TIMEOUT

CHROMIUM = shutil.which("chromium")

_NO_NETWORK = "quic background-networking component-update sync gpu"


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    expect.set_options(timeout=TIMEOUT * 1000 / 2)
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in _NO_NETWORK.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


class Window:
    """``frame`` is our page inside Airflow's. ``faults`` are its errors, and any request to another host."""

    def __init__(self, browser: Browser, url: str, user: str = "admin", **options: Any) -> None:
        self.url = url
        self.faults: list[str] = []
        self.context = browser.new_context(**{"viewport": {"width": 1700, "height": 950}, **options})
        self.context.set_default_timeout(TIMEOUT * 1000 / 2)
        self.page = page = self.context.new_page()
        self.frame: FrameLocator = page.frame_locator("iframe")
        page.on("dialog", lambda dialog: self.faults.append(f"A dialog opened: {dialog.message}"))
        page.on("pageerror", lambda error: self._note(error.stack or "", error.message))
        page.on("console", lambda m: self._note(m.location["url"], m.text) if m.type == "error" else None)
        page.on("request", lambda r: None if r.url.startswith(url) else self._note(r.frame.url, r.url))

        page.goto(f"{url}/auth/login")
        page.locator("input[name=username]").fill(user)
        page.locator("input[name=password]").fill(PASSWORDS[user])
        page.locator("button[type=submit]").click()
        page.get_by_role("button", name="Browse").wait_for()

    def _note(self, source: str, fault: str) -> None:
        if "/inbound-webhooks/" in source and "/plugin/" not in source:
            self.faults.append(fault)

    def open(self, path: str) -> None:
        self.page.goto(f"{self.url}{path}")

    def open_feed(self) -> None:
        if not self.page.url.startswith(self.url):
            self.open("/")
        self.page.get_by_role("button", name="Browse").click()
        self.page.get_by_role("menuitem", name="Webhook Deliveries").click()

    def open_tab(self) -> None:
        self.page.locator("a[href*='plugin/webhooks-']").click()

    def photograph(self, folder: Path | None, name: str) -> None:
        """Show both themes, which Airflow takes from the system's, and save them if there is a folder."""
        for theme in ("dark", "light"):
            self.page.emulate_media(color_scheme=theme)
            expect(self.frame.locator("html")).to_have_class(theme)
            if folder:
                self.page.screenshot(path=folder / f"{name}-{theme}.png")
