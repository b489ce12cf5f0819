"""The console's chat and figures in headless Chromium, against a real server. It is driven by keyboard alone."""

import contextlib
import json
import os
import re
import signal

import pytest

from browser import ADMIN, AS_ADMIN, AUTHORIZED, KEY, chromium
from cutting_proxy import CUT, CuttingProxy
from gpu_check.flux import SMALL
from reference import scripted
from reference.pictures import data_url, png, scene
from support import wait_until
from support.client import ENDLESS, read_reply

NAME = "<img src=x onerror=alert(1)>"
COPY_REPLY = ".assistant:last-child .copy"


@pytest.fixture(scope="module")
def process(module_services, unhurried):
    flags = ("--served-model-name", NAME, "--api-key", KEY, "--admin-key", ADMIN, "--num-shard", 2, "--threads", 1)
    return module_services.serve(unhurried, *flags, "--max-batch-total-tokens", 8192)


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def page(browser, process):
    browser.open_console(process.ready().url)
    yield browser
    assert browser.problems() == []


def replica(process):
    return process.ready().get("/v1/fleet", AUTHORIZED).json()["models"][0]["replicas"][0]


def stop(process, name):
    connection = process.ready().connect()
    connection.request("DELETE", f"/v1/models/{name}", headers=AS_ADMIN)
    assert read_reply(connection).status == 200


@contextlib.contextmanager
def frozen(process):
    """As `Process.frozen`, which would take a shard of the model that was launched last."""
    pid = process.find("started a shard", model=NAME, shard=0)[-1]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def sign_out(page):
    page.tab_to("#sign-out")
    page.run("await Promise.all([page.waitForEvent('load'), page.keyboard.press('Enter')])")
    page.wait_for("#health", "Needs a key")


def test_it_asks_for_a_key_and_shows_nothing_without_one(page):
    sign_out(page)
    assert (page.has_focus("#key"), page.texts(".model")) == (True, [])
    page.fill("#key", "wrong")
    page.press("Enter")
    page.wait_for("#key-hint", "The server refused that API key.")
    page.fill("#key", KEY)
    page.press("Enter")
    page.wait_for(".model h3", NAME)
    assert page.texts(".model .tag") == ["generate"]


def test_it_chats_and_remembers_the_conversation(page, process):
    page.activate("#options summary")
    page.fill("#temperature", 0)
    page.fill("#max-tokens", 12)
    messages = []
    for message in ("Hello", "And then?"):
        page.say(message)
        _, note = page.reply()
        text = page.copied(COPY_REPLY)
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
    page.activate("#options summary")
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
    page.activate("#options summary")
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
    wait_until(lambda: not page.shows("#launch"), "the dialog to close")
    assert (page.texts("#chat-model option"), page.has_focus("#open-launch")) == ([NAME, "org/second one"], True)
    page.activate("[data-stop='org/second one']")
    page.press("Enter")
    page.wait_for(".model h3", NAME)
    assert ADMIN not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_an_encoder_shows_its_task_and_has_no_cache_or_chat(page):
    page.run("""await page.route("**/v1/fleet", async (route) => {
        const json = await (await route.fetch()).json();
        json.models.push({ ...json.models[0], name: "ranker", task: "rerank", can_chat: false });
        await route.fulfill({ json });
    })""")
    page.wait_for(".model .tag", "generate", "rerank")
    assert ["KV cache" in text for text in page.texts(".model")] == [True, False]
    assert page.texts("#chat-model option") == [NAME]
    page.run("await page.unrouteAll({ behavior: 'ignoreErrors' })")


def test_it_draws_an_image_with_a_progress_bar(page, process, tmp_path):
    client = process.ready()
    assert page.texts("#tasks button") == ["Chat", "Complete"]
    client.post("/v1/models", {"model_name": "flux", "model_path": str(SMALL.write(tmp_path))}, AS_ADMIN).json()
    page.wait_for("#image-model option", "flux")
    page.activate("#tasks [data-key=image]")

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
    shown = """const it = document.querySelector('#image-output img');
        it.decode().then(() => [it.src, it.alt, it.naturalWidth])"""
    assert page.evaluate(shown) == [image["url"], NAME, 48]
    stop(process, "flux")


def test_it_works_under_a_prefix_that_a_proxy_strips(page):
    page.run("""await page.route("**/*", async (route) => {
        const url = route.request().url();
        if (!url.includes("/llm/")) return problems.push(`left the prefix: ${url}`) && route.abort();
        await route.fulfill({ response: await route.fetch({ url: url.replace("/llm/", "/") }) });
    });
    await page.goto(site.origin + "/llm/ui")""")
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
    assert page.fits_a_phone()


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


def record_chats(page):
    """Gives a function that lists the messages of each chat request since."""
    page.run("""site.chats = [];
    await page.route("**/v1/chat/completions", (route) => {
        site.chats.push(route.request().postDataJSON().messages.map(({ content }) => content));
        return route.continue();
    })""")
    return lambda: page.run("return site.chats")


def set_options(page, **values):
    page.activate("#options summary")
    for name, value in values.items():
        page.fill(f"#{name.replace('_', '-')}", value)


def test_a_message_stopped_before_its_reply_leaves_the_screen_as_it_leaves_the_chat(page, process):
    chats = record_chats(page)
    set_options(page, regex="[a-z]{3}")
    with frozen(process):
        page.say("First")
        wait_until(chats, "the request")
        page.press("Escape")
        assert page.reply() == ("", "Stopped. This message got no answer, so it will be left out of the chat.")
    assert (page.texts(".unsent"), page.value("#message")) == (["First"], "First")
    page.say("Second")
    page.reply()
    page.say("Third")
    page.reply()
    assert page.texts(".user") == ["Second", "Third"]
    assert chats()[-1] == page.texts(".turn .text")[:-1]


def test_a_reply_stops_while_an_option_is_invalid(page, process):
    with frozen(process):
        page.say("Go on")
        set_options(page, temperature=-1)
        page.activate("#send")
        assert page.reply()[1].startswith("Stopped")


MARKDOWN = """# Title
Some **bold**, *slanted*, `<i>code</i>`, 2 * 3 * 4 and snake_case_name.

3. three
   - inner
4. four

> quoted

```html
<script>alert(1)</script>
  **as typed**
```

| a | b |
|---|---|
| 1 | [site](https://example.com/a_(b)) |

[run](javascript:alert(2)) ![picture](https://example.com/x.png) <img src=x onerror=alert(3)>"""


def test_markdown_is_rendered_safely_and_thoughts_are_folded(page, process, tmp_path):
    script = ["<think>", "I need", " a *plan*.", "</think>\n\n", MARKDOWN[:60], MARKDOWN[60:]]
    body = {"model_name": "writer", "model_path": str(scripted.write(tmp_path, scripted.AGENT_TEMPLATE, script))}
    process.ready().post("/v1/models", {**body, "max_total_tokens": 8192}, AS_ADMIN).json()
    page.wait_for("#chat-model option", NAME, "writer")
    page.activate("[data-try=writer]")
    page.say("Write")
    page.reply()
    expected = {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p > code": ["<i>code</i>"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul li": ["inner"],
        "blockquote": ["quoted"],
        "pre": ["<script>alert(1)</script>\n  **as typed**"],
        "td": ["1", "site"],
        "a": ["site", "picture"],
        "a[href='https://example.com/a_(b)'][rel='noopener noreferrer']": ["site"],
        "> p:last-child": ["[run](javascript:alert(2)) picture <img src=x onerror=alert(3)>"],
        ":is(script, img, i)": [],
    }
    assert {selector: page.texts(f".assistant .text {selector}") for selector in expected} == expected
    assert not page.shows(".thought p")
    page.activate(".thought summary")
    assert (page.shows(".thought p"), page.texts(".thought p")) == (True, ["I need a plan."])
    assert page.copied(COPY_REPLY) == MARKDOWN
    assert page.fits_a_phone()
    stop(process, "writer")


def test_marks_that_never_close_or_nest_without_end_stay_text(page):
    marks = ["> ", "- ", "1. ", "*a ", "**a ", "_a ", "[", "[a](", "|"]
    lengths = page.evaluate(f"""import("./ui/markdown.js").then(({{ markdown }}) =>
        {json.dumps(marks)}.map((mark) => markdown(mark.repeat(5000) + "end").at(-1).textContent.length))""")
    assert min(lengths) > 4900


def test_a_long_reply_is_followed_until_the_reader_scrolls_up(page):
    def place():
        """The pixels above and below what is shown."""
        top, height, shown = page.evaluate("[transcript.scrollTop, transcript.scrollHeight, transcript.clientHeight]")
        return top, height - shown - top

    set_options(page, regex="(# [a-z]\\n){5000}", max_tokens=ENDLESS)
    page.say("Go on")
    wait_until(lambda: place()[0] > 100, "the reply to outgrow its box")
    assert place()[1] <= 1
    page.tab_to("#transcript")
    page.press("Home")
    wait_until(lambda: place()[0] == 0, "the top")
    below = place()[1]
    wait_until(lambda: place()[1] > below + 60, "more of the reply")
    assert place()[0] == 0
    page.activate("#latest")
    top = place()[0]
    wait_until(lambda: place()[0] > top + 60, "it to follow again")
    assert (place()[1] <= 1, page.shows("#latest")) == (True, False)
    page.press("Escape")
    assert page.reply()[1] == "Stopped"


def test_a_reload_keeps_the_chat_and_its_options_and_signing_out_forgets_all(page):
    set_options(page, regex="[a-z]{3}", system="It's brief")
    page.say("Hello")
    answer, _ = page.reply()
    page.fill("#message", "A draft")
    page.run("await page.reload()")
    page.wait_for("#health", "Healthy")
    assert page.texts(".turn .text") == ["Hello", answer]
    assert page.texts("#options summary") == ["Options: system prompt, reply pattern"]
    assert re.fullmatch("[a-z]{3}", page.run_curl("#chat")["choices"][0]["message"]["content"])
    chats = record_chats(page)
    page.activate("#send")
    page.reply()
    assert chats() == [["It's brief", "Hello", answer, "A draft"]]

    sign_out(page)
    assert (page.texts(".turn, .model"), page.value("#system"), page.shows("#sign-out")) == ([], "", False)
    assert page.evaluate("Object.keys(sessionStorage)") == []


def test_a_broken_stream_resumes_with_exactly_the_rest(page, process):
    with CuttingProxy(process.ready()) as proxy:
        page.open_console(proxy.url)
        set_options(page, regex="[a-z]{24}", temperature=0)
        proxy.faults = [CUT, 503, CUT]
        page.say("Hello")
        text, note = page.reply()
        whole = process.ready().post("/v1/chat/completions", {
            "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "guided_regex": "[a-z]{24}"
        }, AUTHORIZED).json()  # fmt: skip
        assert text == whole["choices"][0]["message"]["content"]
        assert re.fullmatch(f"{whole['usage']['completion_tokens']} tokens · .* · resumed", note)
        first, refused, again, last = proxy.last_event_ids
        assert first is None is not refused == again != last

        proxy.faults = [CUT, 400]
        page.say("Again")
        text, note = page.reply()
        assert (0 < len(text) < 24, note) == (True, "The server refused the request (status 400).")
        page.run("await page.goto('about:blank')")
