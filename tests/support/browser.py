"""Headless Chromium, for tests of pages."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


def find_chromium():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    return chromium


@contextlib.contextmanager
def browser_context(**options):
    """A browser in whose pages any script error, and any request to another host, fails the test."""
    chromium = find_chromium()
    expect.set_options(timeout=90_000)
    faults = []
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context(**options)
        context.set_default_timeout(90_000)
        context.on("weberror", lambda raised: faults.append(raised.error))
        context.on(
            "request",
            lambda sent: sent.url.startswith(("http://127.0.0.1:", "blob:", "file:")) or faults.append(sent.url),
        )
        yield context
    assert faults == []


@contextlib.contextmanager
def browser_page(**options):
    with browser_context(**options) as context:
        yield context.new_page()
