"""The console in headless Chromium, against a real server. It is driven by keyboard alone."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from gpu_check.flux import SMALL
from reference.pictures import data_url, png, scene
from support import wait_until
from support.client import ENDLESS, read_reply

NAME = "<img src=x onerror=alert(1)>"
KEY, ADMIN = "user-key", "admin-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


class Page:
    def __init__(self, browser):
        self.browser = browser

    def run(self, script):
        print(json.dumps(script), file=self.browser.stdin, flush=True)
        reply = json.loads(self.browser.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply.get("value")

    def evaluate(self, expression):
        return self.run(f"return page.evaluate({json.dumps(expression)})")

    def texts(self, selector):
        return self.run(f"return page.locator({json.dumps(selector)}).allTextContents()")

    def wait_for(self, selector, *texts):
        wait_until(lambda: self.texts(selector) == list(texts), f"{selector} to say {texts}")

    def press(self, key):
        self.run(f"await page.keyboard.press({json.dumps(key)})")

    def has_focus(self, selector):
        return self.evaluate(f"document.activeElement.matches({json.dumps(selector)})")

    def tab_to(self, selector):
        for _ in range(40):
            if self.has_focus(selector):
                return
            self.press("Tab")
        pytest.fail(f"Tab never reached {selector}")

    def activate(self, selector):
        self.tab_to(selector)
        self.press("Enter")

    def fill(self, selector, text):
        self.tab_to(selector)
        self.press("Control+A")
        self.run(f"await page.keyboard.insertText({json.dumps(str(text))})")

    def say(self, message):
        self.fill("#message", message)
        self.press("Enter")

    def reply(self):
        wait_until(lambda: self.texts(".assistant:last-child:not([aria-busy])"), "the reply's end")
        return self.texts(".assistant .text")[-1], self.texts(".assistant small")[-1]


@pytest.fixture(scope="module")
def process(module_services, unhurried):
    flags = ("--served-model-name", NAME, "--api-key", KEY, "--admin-key", ADMIN, "--num-shard", 2, "--threads", 1)
    return module_services.serve(unhurried, *flags, "--max-batch-total-tokens", 8192)


@pytest.fixture(scope="module")
def browser(process):
    line = ["node", Path(__file__).with_name("browser.cjs"), shutil.which("chromium"), process.ready().url]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        yield Page(node)


@pytest.fixture
def page(browser):
    browser.run("await page.unrouteAll(); await page.goto('/ui/')")
    wait_until(lambda: browser.texts("#health") != ["Connecting"], "the first poll")
    if browser.texts("#health") == ["Needs a key"]:
        browser.fill("#key", KEY)
        browser.press("Enter")
    browser.wait_for("#health", "Healthy")
    yield browser
    assert browser.run("return problems.splice(0)") == []


def replica(process):
    return process.ready().get("/v1/fleet", AUTHORIZED).json()["models"][0]["replicas"][0]


def test_it_asks_for_a_key_and_shows_nothing_without_one(page):
    page.run("await page.evaluate('sessionStorage.clear()'); await page.reload()")
    page.wait_for("#health", "Needs a key")
    assert (page.has_focus("#key"), page.texts(".model")) == (True, [])
    page.fill("#key", "wrong")
    page.press("Enter")
    page.wait_for("#key-hint", "The server refused that key.")
    page.fill("#key", KEY)
    page.press("Enter")
    page.wait_for(".model h3", NAME)
    assert page.texts(".model .tag") == ["generate"]


def test_it_chats_and_remembers_the_conversation(page, process):
    page.activate("summary")
    page.fill("#temperature", 0)
    page.fill("#max-tokens", 12)
    messages = []
    for message in ("Hello", "And then?"):
        page.say(message)
        text, note = page.reply()
        messages.append({"role": "user", "content": message})
        body = {"messages": messages, "temperature": 0, "max_tokens": 12}
        (choice,) = process.ready().post("/v1/chat/completions", body, AUTHORIZED).json()["choices"]
        assert text == choice["message"]["content"] != ""
        assert note.startswith("12 tokens · first in ")
        messages.append({"role": "assistant", "content": text})
    page.activate("#clear")
    assert page.texts(".turn") == []


def test_markup_in_a_reply_a_name_and_an_error_stays_text(page):
    markup = "<script>alert(1)</script><img src=x onerror=alert(2)>"
    page.activate("summary")
    page.fill("#regex", re.sub("[()]", r"\\\g<0>", markup))
    page.say(markup)
    assert page.reply()[0] == markup
    page.fill("#regex", "<b>(")
    page.say("Again")
    assert "guided_regex" in page.reply()[1]
    assert page.evaluate("document.getElementById('message').value") == "Again"
    assert page.texts("#chat-model option") == [NAME]
    assert page.texts("main script, main img, #transcript b") == []


def test_a_reply_streams_moves_the_charts_and_stops_on_escape(page, process):
    page.activate("summary")
    page.fill("#regex", "[a-z ]{50000}")
    page.fill("#max-tokens", ENDLESS)
    page.say("Go on")
    page.wait_for("[data-key=Queue] b", "0", "1")
    for chart in ("Throughput", "Between tokens", "KV cache"):
        wait_until(lambda chart=chart: re.search("[1-9]", page.texts(f"[data-key='{chart}'] b")[0]), chart)
    assert page.texts(".assistant[aria-busy] .text") not in ([], [""])
    page.press("Escape")
    assert page.reply()[1] == "Stopped"
    wait_until(lambda: replica(process)["running"] == 0, "the request to be cancelled")


def test_it_shows_a_killed_shard_and_its_recovery(page, process):
    page.tab_to("[data-stop]")
    assert page.texts(".shard .state") == ["ready", "ready"]
    started = len(process.find("started a shard"))
    os.kill(process.shard_pids()[1], signal.SIGKILL)
    # A restart is quicker than a poll, so its successor is held back.
    successor = process.event("started a shard", started)["pid"]
    os.kill(successor, signal.SIGSTOP)
    page.wait_for(".shard .state", "restarting", "failed")
    assert page.texts("#health") == ["Not serving"]
    os.kill(successor, signal.SIGCONT)
    page.wait_for(".shard .state", "ready", "ready")
    assert re.match("rank 1 .* killed by SIGKILL; likely cause: ", page.texts(".failure span")[0])
    assert "Restarts1" in page.texts(".replica dl div")
    assert page.has_focus("[data-stop]")


def test_it_launches_and_stops_a_model_with_the_admin_key(page, tiny):
    page.activate("#open-launch")
    page.fill("#launch [name=model]", tiny)
    page.fill("#launch [name=served]", "org/second one")
    page.fill("#launch [name=settings]", '{"device": "cpu", "max_batch_total_tokens": 8192}')
    page.fill("#launch [name=key]", KEY)
    page.press("Enter")
    wait_until(lambda: "needs the admin key" in page.texts("#launch .error")[0], "the refusal")
    page.fill("#launch [name=key]", ADMIN)
    page.press("Enter")
    page.wait_for(".model > .title .state", "ready", "ready")
    assert (page.texts("#chat-model option"), page.has_focus("#open-launch")) == ([NAME, "org/second one"], True)
    page.activate("[data-stop='org/second one']")
    page.press("Enter")
    page.wait_for(".model h3", NAME)
    assert ADMIN not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_an_encoder_shows_its_task_and_has_no_cache_or_chat(page):
    page.run("""await page.route("**/v1/fleet", async (route) => {
        const json = await (await route.fetch()).json();
        json.models.push({ ...json.models[0], name: "ranker", task: "rerank" });
        await route.fulfill({ json });
    })""")
    page.wait_for(".model .tag", "generate", "rerank")
    assert ["KV cache" in text for text in page.texts(".model")] == [True, False]
    assert page.texts("#chat-model option") == [NAME]
    page.run("await page.unrouteAll({ behavior: 'ignoreErrors' })")


def test_it_draws_an_image_with_a_progress_bar(page, process, tmp_path):
    client, admin = process.ready(), {"Authorization": f"Bearer {ADMIN}"}
    assert page.evaluate("document.getElementById('images').hidden")
    client.post("/v1/models", {"model_name": "flux", "model_path": str(SMALL.write(tmp_path))}, admin).json()
    page.wait_for("#image-model option", "flux")

    def draw(size, steps):
        for field, value in {"size": size, "steps": steps, "seed": 3, "prompt": NAME}.items():
            page.fill(f"#image-{field}", value)
        page.press("Enter")

    draw("50x50", 2)
    wait_until(lambda: "multiples of 16" in page.texts("#image-note")[0], "the refusal")
    draw("512x512", 200)
    wait_until(lambda: 0 < page.evaluate("document.getElementById('image-progress').value") < 1, "progress")
    page.press("Escape")
    page.wait_for("#image-note", "Stopped")
    draw("48x32", 2)
    wait_until(lambda: page.texts("#image-note")[0].startswith("48x32 · seed 3 · "), "the image")
    body = {"prompt": NAME, "size": "48x32", "seed": 3, "num_inference_steps": 2}
    [image] = client.post("/v1/images/generations", body, AUTHORIZED).json()["data"]
    shown = (
        "const it = document.querySelector('#canvas img'); it.decode().then(() => [it.src, it.alt, it.naturalWidth])"
    )
    assert page.evaluate(shown) == [image["url"], NAME, 48]
    connection = client.connect()
    connection.request("DELETE", "/v1/models/flux", headers=admin)
    assert read_reply(connection).status == 200


def test_it_works_under_a_prefix_that_a_proxy_strips(page):
    page.run("""await page.route("**/*", async (route) => {
        const url = route.request().url();
        if (!url.includes("/llm/")) return problems.push(`left the prefix: ${url}`) && route.abort();
        await route.fulfill({ response: await route.fetch({ url: url.replace("/llm/", "/") }) });
    });
    await page.goto("/llm/ui")""")
    page.wait_for(".model h3", NAME)
    page.run("await page.goto('about:blank'); await page.unrouteAll({ behavior: 'ignoreErrors' })")


def test_the_skip_link_themes_and_a_narrow_screen(page):
    page.run("await page.reload()")
    page.press("Tab")
    page.press("Enter")
    assert page.has_focus("#message")

    def is_dark():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark()
    page.run("await page.emulateMedia({ colorScheme: 'dark' })")
    assert is_dark()
    page.activate("#theme")
    assert (page.texts("#theme"), is_dark()) == (["Theme: light"], False)
    page.wait_for("#health", "Healthy")
    page.run("await page.setViewportSize({ width: 360, height: 740 })")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_it_attaches_a_picture_and_keeps_it_if_the_model_refuses(page, tmp_path):
    (tmp_path / "a.png").write_bytes(file := png(scene(8, 8)))
    page.tab_to("#attach")
    chosen = f"(await chooser).setFiles({json.dumps(str(tmp_path / 'a.png'))})"
    page.run(f"const chooser = page.waitForEvent('filechooser'); await page.keyboard.press('Enter'); await {chosen}")
    page.wait_for("#attached button", "")
    page.say("What is this?")
    assert "`messages[0].content[0]` is a picture, but the model" in page.reply()[1]
    assert page.evaluate("[...document.querySelectorAll('.thumbnail')].map((it) => it.src)") == [data_url(file)] * 2
    page.activate("#attached button")
    assert page.texts("#attached button") == []
