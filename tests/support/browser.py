"""Launches headless Chromium to open local HTML files."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

LAPTOP_VIEWPORT = {"width": 1366, "height": 860}

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS)
        try:
            yield browser
        finally:
            browser.close()
