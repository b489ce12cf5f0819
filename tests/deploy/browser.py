"""A page in headless Chromium, which tests drive by keyboard."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support import PATIENCE, wait_until

KEY, ADMIN = "user-key", "admin-key"
AUTHORIZED, AS_ADMIN = ({"Authorization": f"Bearer {key}"} for key in (KEY, ADMIN))

# The console polls once a second, and tests would spend most of their time waiting for that.
QUICK_POLLS = "const usual = setTimeout; window.setTimeout = (act, ms) => usual(act, ms === 1000 ? 150 : ms)"
KEY_TOWARDS = """(selector) => {
    if (document.activeElement.matches(selector)) return null;
    const place = document.activeElement.compareDocumentPosition(document.querySelector(selector));
    return place === Node.DOCUMENT_POSITION_PRECEDING ? "Shift+Tab" : "Tab";
}"""


class Page:
    def __init__(self, node: subprocess.Popen[str]) -> None:
        self.node, self.visits = node, 0

    def run(self, script: str) -> Any:
        assert self.node.stdout
        print(json.dumps(script), file=self.node.stdin, flush=True)
        reply = json.loads(self.node.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply.get("value")

    def open(self, origin: str, path: str, api_key: str = "") -> None:
        """As in a new tab. Afterwards a request to any other origin is a problem."""
        self.visits += 1
        # A page saves its state as it closes, so that is cleared as the next one opens, and only that once.
        forget = f"""if (location.origin === {json.dumps(origin)} && (localStorage.visits ?? 0) < {self.visits}) {{
            localStorage.visits = {self.visits};
            sessionStorage.clear();
            sessionStorage["shardfleet-api-key"] = {json.dumps(api_key)};
        }}"""
        self.run(f"""await page.unrouteAll({{ behavior: "ignoreErrors" }});
            if (site.origin !== {json.dumps(origin)}) await page.goto("about:blank");
            site.origin = {json.dumps(origin)};
            await page.addInitScript({json.dumps(forget)});
            await page.setViewportSize({{ width: 1280, height: 800 }});
            await page.goto(site.origin + {json.dumps(path)})""")

    def open_console(self, origin: str, api_key: str = KEY) -> None:
        self.open(origin, "/ui/", api_key)
        self.wait_for("#health", "Healthy")

    def problems(self) -> Any:
        return self.run("return problems.splice(0)")

    def evaluate(self, expression: str) -> Any:
        return self.run(f"return page.evaluate({json.dumps(expression)})")

    def texts(self, selector: str) -> Any:
        return self.run(f"return page.locator({json.dumps(selector)}).allTextContents()")

    def value(self, selector: str) -> Any:
        return self.run(f"return page.inputValue({json.dumps(selector)})")

    def shows(self, selector: str) -> Any:
        return self.run(f"return page.isVisible({json.dumps(selector)})")

    def wait_for(self, selector: str, *texts: str) -> None:
        wait_until(lambda: self.texts(selector) == list(texts), f"{selector} to say {texts}")

    def wait_for_part(self, selector: str, part: str) -> None:
        wait_until(lambda: part in "".join(self.texts(selector)), f"{selector} to hold {part!r}")

    def press(self, key: str) -> None:
        self.run(f"await page.keyboard.press({json.dumps(key)})")

    def has_focus(self, selector: str) -> Any:
        return self.evaluate(f"document.activeElement.matches({json.dumps(selector)})")

    def tab_to(self, selector: str) -> None:
        was_reached = self.run(f"""for (let presses = 0; presses < 60; presses++) {{
            const key = await page.evaluate(({KEY_TOWARDS}), {json.dumps(selector)});
            if (!key) return true;
            await page.keyboard.press(key);
        }}""")
        assert was_reached, f"Tab never reached {selector}"

    def activate(self, selector: str) -> None:
        self.tab_to(selector)
        self.press("Enter")

    def fill(self, selector: str, text: object) -> None:
        self.tab_to(selector)
        self.press("Control+A")
        self.run(f"await page.keyboard.insertText({json.dumps(str(text))})")

    def say(self, message: str) -> None:
        self.fill("#message", message)
        self.press("Enter")

    def reply(self) -> tuple[str, str]:
        wait_until(lambda: self.texts(".assistant:last-child:not([aria-busy])"), "the reply's end")
        return self.texts(".assistant .text")[-1], self.texts(".assistant small")[-1]

    def copied(self, button: str) -> Any:
        self.evaluate("navigator.clipboard.writeText('')")
        self.activate(button)
        return wait_until(lambda: self.evaluate("navigator.clipboard.readText()"), "the copy")

    def run_curl(self, panel: str) -> Any:
        """Copies a panel's command, and gives the JSON that a shell gets from it."""
        self.activate(f"{panel} .curl summary")
        command = self.copied(f"{panel} .curl .copy")
        assert self.texts(f"{panel} .curl code") == [command]
        assert KEY not in command
        assert ADMIN not in command
        variables = {"PATH": os.environ["PATH"], "API_KEY": KEY, "ADMIN_KEY": ADMIN}
        shell = subprocess.run(["sh"], input=command, env=variables, capture_output=True, text=True, timeout=PATIENCE)
        assert shell.returncode == 0, shell.stderr
        return json.loads(shell.stdout)

    def fits_a_phone(self) -> Any:
        """Whether, at a phone's width, nothing reaches past the screen or is cut off by its own box."""
        self.run("await page.setViewportSize({ width: 360, height: 740 })")
        boxes = "[...document.querySelectorAll('html, dialog, dt, dd, td, th, .chart p')]"
        return self.evaluate(f"{boxes}.every((it) => it.scrollWidth <= it.clientWidth)")


@contextlib.contextmanager
def chromium() -> Iterator[Page]:
    line = ["node", str(Path(__file__).with_name("browser.cjs")), str(shutil.which("chromium"))]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        page = Page(node)
        page.run(f"await context.addInitScript({json.dumps(QUICK_POLLS)})")
        yield page
