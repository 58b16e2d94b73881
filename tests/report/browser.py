"""Headless Chromium, driven over the DevTools protocol."""

import base64
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager

from websockets.sync.client import connect

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--remote-debugging-port=0",
)
_PATIENCE = 60
_KEYS = {"Tab": (9, ""), "Enter": (13, "\r"), "End": (35, ""), "Home": (36, "")}
_KEYS |= {"ArrowUp": (38, ""), "ArrowDown": (40, ""), ".": (190, ".")}


class Browser:
    def __init__(self, socket):
        self._socket, self._calls, self._session, self.events = socket, 0, {}, []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self._call(f"{domain}.enable")

    def _receive(self):
        message = json.loads(self._socket.recv(_PATIENCE))
        if "method" in message:
            self.events.append(message)
        return message

    def _call(self, method, **params):
        self._calls += 1
        call = {"id": self._calls, "method": method, "params": params}
        self._socket.send(json.dumps(call | self._session))
        while (message := self._receive()).get("id") != self._calls:
            pass
        return message["result"]

    def _seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def open(self, path, width, theme="light"):
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self._call("Emulation.setEmulatedMedia", features=features)
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **screen)
        self.events.clear()
        self._call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        options = {"returnByValue": True, "awaitPromise": True}
        answer = self._call("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def press(self, *keys):
        """As a keyboard does. A key is one character, a name such as `Tab`, or `Shift+Tab`."""
        for each in keys:
            key = each.removeprefix("Shift+")
            code, text = _KEYS.get(key) or (ord(key.upper()), key)
            event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": 8 * (key != each)}
            self._call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self._call("Input.dispatchKeyEvent", type="keyUp", **event)

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    @property
    def requests(self):
        urls = [each["request"]["url"] for each in self._seen("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]

    @property
    def console(self):
        return self._seen("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")


@contextmanager
def running_browser(program, profile):
    command = [program, *_FLAGS, f"--user-data-dir={profile}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # it does not start as root otherwise
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, start_new_session=True, **quiet)
    try:
        address, deadline = profile / "DevToolsActivePort", time.monotonic() + _PATIENCE
        while not (address.exists() and len(address.read_text().split()) == 2):
            assert process.poll() is None and time.monotonic() < deadline, "Chromium did not start"
            time.sleep(0.05)
        port, path = address.read_text().split()
        with connect(f"ws://127.0.0.1:{port}{path}", max_size=None, proxy=None) as socket:
            yield Browser(socket)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
