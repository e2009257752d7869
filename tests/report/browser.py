"""Drive a headless Chromium by its DevTools protocol, over a pair of pipes."""

import json
import os
import select
import shutil
import subprocess
import time

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_PATIENCE = 60


class Browser:
    def __init__(self, profile):
        (commands, self._commands), (self._replies, replies) = os.pipe(), os.pipe()
        flags = ["--headless", "--no-sandbox", "--remote-debugging-pipe", "--disable-gpu"]
        flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        # Chromium expects the pipes as descriptors 3 and 4.
        launcher = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*launcher, CHROMIUM, *flags, f"--user-data-dir={profile}"],
            stdin=commands,
            stdout=replies,
        )
        os.close(commands), os.close(replies)
        self._unread, self._sent, self._session, self.events = b"", 0, {}, []
        page = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **page)
        for domain in ("Network", "Runtime"):
            self.call(f"{domain}.enable")
        # Videos play only while they are in view.
        screen = {"width": 1400, "height": 2500, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._sent:
            self.events.append(reply)
        assert "result" in reply, reply
        return reply["result"]

    def open(self, page):
        self.events.clear()
        self.call("Page.navigate", url=page.as_uri())
        self.wait_for(
            f"location.href == {json.dumps(page.as_uri())} && document.readyState == 'complete'"
        )

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        """Evaluate an expression of `e` for every element that matches."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.map(e => {expression})")

    def wait_for(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while not self.evaluate(condition):
            assert time.monotonic() < deadline, condition
            time.sleep(0.05)

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def close(self):
        os.close(self._commands)  # At which Chromium quits.
        self._process.wait(_PATIENCE)
        os.close(self._replies)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], _PATIENCE)[0], "Chromium is silent"
            chunk = os.read(self._replies, 2**20)
            assert chunk, "Chromium has quit"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
