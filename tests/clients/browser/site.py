"""The built package, a web server on loopback, and Chromium with a profile that outlasts it."""

import contextlib
import functools
import hashlib
import http.server
import os
import shutil
import signal
import ssl
import subprocess
import threading

import filelock
import pytest
from playwright.sync_api import Error, sync_playwright

from tests.manual import ROOT
from tests.support.browser import find_chromium
from tests.support.processes import wait_for

PACKAGE = ROOT / "clients" / "js"
_VENDOR = PACKAGE / "node_modules" / ".cache" / "vendor"
_PAGE = '<!doctype html><link rel="icon" href="data:,">'
_OPEN = """async options => {
    window.peerloom = await import("/vendor/peerloom.js");
    const runtime = options.models ? import("/vendor/ort.wasm.bundle.min.mjs") : undefined;
    delete options.models;
    window.node = await peerloom.MicroNode.open("/network.json", {runtime, ...options});
}"""


def npm(*arguments):
    done = subprocess.run(["npm", *map(str, arguments)], cwd=PACKAGE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _once(name, files, action):
    """Do `action` unless it was done for these files as they are now."""
    stamp = _VENDOR.with_name(name)
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        action()
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(digest)


def building():
    """A lock on the package's folder, since tests run side by side."""
    return filelock.FileLock(PACKAGE / ".build.lock")


@functools.cache
def built():
    """A folder with the package and ONNX Runtime in it, installed and built if need be."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js and npm are not installed")
    with building():
        _once("installed", [PACKAGE / "package-lock.json"], lambda: npm("ci", "--no-audit", "--no-fund"))
        sources = [PACKAGE / "build.js", *PACKAGE.glob("src/**/*.ts")]
        _once("built", sources, lambda: npm("run", "build", "--", _VENDOR))
    return _VENDOR


class _Handler(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Access-Control-Allow-Origin", "*")  # For a sandboxed frame.
        super().end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, certificate=None):
    """The folder's URL. `certificate` is the paths of a chain and its key, for HTTPS."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Site:
    """One player's browser, and a site with the package and a network file. Any script error fails the test."""

    def __init__(self, folder, network_file, certificate=None):
        self._chromium, self._certificate = find_chromium(), certificate
        self.folder, self.profile = folder / "site", folder / "profile"
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "vendor").symlink_to(built())
        (self.folder / "blank.html").write_text(_PAGE)
        shutil.copy(network_file, self.folder / "network.json")
        self._faults, self._context = [], None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.url = stack.enter_context(serving(self.folder, self._certificate))
            self._playwright = stack.enter_context(sync_playwright())
            stack.callback(self.quit)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()
        assert self._faults == []

    def tab(self, path="/blank.html"):
        """A new tab. The browser starts if it is not running."""
        if self._context is None:
            launch = self._playwright.chromium.launch_persistent_context
            flags = ["--ignore-certificate-errors"] if self._certificate else []  # It is self-signed.
            self._context = launch(self.profile, executable_path=self._chromium, args=flags)
            self._context.set_default_timeout(120_000)
        page = self._context.new_page()
        page.on("pageerror", lambda error: self._faults.append(error))
        page.goto(self.url + path)
        return page

    def open(self, page=None, **options):
        """A tab with an open `node`. `models=True` gives it ONNX Runtime."""
        page = page or self.tab()
        page.evaluate(_OPEN, options)
        return page

    def quit(self):
        if self._context is not None:
            with contextlib.suppress(Error):  # It was killed.
                self._context.close()
        self._context = None

    def kill(self):
        """`kill -9` of each of this browser's processes."""
        session = self._context.browser.new_browser_cdp_session()
        for process in session.send("SystemInfo.getProcessInfo")["processInfo"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process["id"], signal.SIGKILL)
        self.quit()


def run(page, script, argument=None):
    """The result of `script`, which is the body of an async function of `argument`."""
    return page.evaluate(f"async argument => {{ {script} }}", argument)


def status(page):
    return run(page, "return node.status()")


def until(page, expression):
    return wait_for(lambda: run(page, f"return {expression}"), what=expression)
