"""One server and one Chromium for the whole session. Each `visit` is a visitor of their own.

Set NAUTILUS_SCREENSHOTS to a folder to keep the pictures that the tests take.
"""

import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from nautilus.tuning.children import child_environment
from tests.app.browsing import Visitor

ROOT = Path(__file__).resolve().parents[2]
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@dataclass(frozen=True)
class Server:
    url: str
    home: Path  # its NAUTILUS_HOME
    log: Path


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("studio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "nautilus", "app", "--port", str(port), "--no-browser"]
    log = home / "server.log"
    for name in ("app.py", "streamlit.py"):
        (home / name).write_text("raise SystemExit('a file of the user was imported')")
    with log.open("w") as output:
        environment = child_environment() | {"NAUTILUS_HOME": str(home)}
        process = subprocess.Popen(command, cwd=home, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Server(f"http://127.0.0.1:{port}", home, log)
    finally:
        process.kill()
        process.wait()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    sync_api.expect.set_options(timeout=30_000)
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser, server):
    """`visit("see", work, size=(1024, 768), dark=True, run="7")` opens a page as a new visitor."""
    visitors = []
    logged = len(server.log.read_text())

    def open_page(page="", work=None, size=(1440, 900), dark=False, **parameters):
        visitors.append(Visitor(browser, server.url, size, dark))
        return visitors[-1].open(page, work, **parameters)

    yield open_page
    for visitor in visitors:
        visitor.page.context.close()
    assert [error for visitor in visitors for error in visitor.script_errors] == []
    assert "Traceback" not in server.log.read_text()[logged:], server.log.read_text()[logged:]
