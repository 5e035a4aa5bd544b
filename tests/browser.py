"""Real Chromium, driven by Playwright."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.needs import need_program
from tests.swarm import PATIENCE

HOSTILE = '<img src=x onerror="alert(1)">\x1b[31m\nnext'


@pytest.fixture(scope="module")
def chromium():
    """Playwright keeps an event loop running in this thread, so a module that uses it cannot call asyncio.run."""
    need_program("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(chromium):
    """The test fails if the page raises, breaks its security policy, opens a dialog or asks another host."""
    context, faults = chromium.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    context.close()
    assert faults == []
