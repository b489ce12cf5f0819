"""The page at /docs in headless Chromium, against a server that has keys and a model for every task."""

import json
import re
import shutil

import pytest

from browser import ADMIN, AUTHORIZED, KEY, chromium
from gpu_check import lora
from gpu_check.flux import SMALL
from reference import encoders, retrieval
from support import wait_until
from support.hub import COMMIT

CHAT = "[id='POST-/v1/chat/completions']"
# In one call, since there are some fifty examples. The other tests use the keyboard.
RUN_EXAMPLE = """async (selector, index, adapter) => {
    const part = (inner) => document.querySelector(`${selector} ${inner}`);
    const deadline = Date.now() + 90_000;
    async function until(holds) {
        while (!holds() && Date.now() < deadline) await new Promise((resume) => setTimeout(resume, 5));
    }
    if (index) {
        part("select").selectedIndex = index;
        part("select").dispatchEvent(new Event("input", { bubbles: true }));
    } else {
        part("summary").click();
        await until(() => part(".run"));
    }
    // The one thing that an example cannot know.
    if (part("textarea")) part("textarea").value = part("textarea").value.replace("/adapters/example", adapter);
    part(".run").click();
    await until(() => part(".run").textContent === "Run");
    return [part("[role=status]").textContent, part(".output").textContent];
}"""


@pytest.fixture(scope="module")
def client(module_services, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {
        "our/chat": tiny,
        "our/embedder": encoders.RANDOM["bert-first"].write(folder / "embedder"),
        "ranker": encoders.RANDOM["bert-reranker"].write(folder / "ranker"),
        "classifier": encoders.RANDOM["roberta-classifier"].write(folder / "classifier"),
        "tagger": retrieval.write("bert-tags", folder / "tagger"),
        "flux": SMALL.write(folder / "flux"),
    }
    tables = [f'[[models]]\nmodel_id = "{path}"\nserved_model_name = "{name}"\n' for name, path in paths.items()]
    tables[0] += "enable_lora = true\n"
    (folder / "fleet.toml").write_text("".join(tables))
    # A small model stands in the cache for the one that an example launches.
    cached = folder / "cache" / "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    shutil.copytree(tiny, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    flags = ("--device", "cpu", "--threads", 1, "--port", 0, "--api-key", KEY, "--admin-key", ADMIN)
    process = module_services.start("serve", folder / "fleet.toml", *flags, env={"HF_HUB_CACHE": str(folder / "cache")})
    process.event("a model is ready", len(paths) - 1)
    return process.ready()


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def page(browser, client):
    browser.open(client.url, "/docs/")
    browser.wait_for_part("#served", "This server needs an API key")
    yield browser
    assert browser.problems() == []


def enter_keys(page):
    page.fill("#key", KEY)
    page.fill("#admin-key", ADMIN)
    page.press("Enter")
    page.wait_for_part("#served", "our/chat (generate)")


def outcome(page, route):
    status = f"{route} .actions [role=status]"
    wait_until(lambda: page.texts(status) not in ([""], ["Waiting"]), "the reply")
    return page.texts(status)[0], "".join(page.texts(f"{route} .output"))


def test_every_route_has_examples_and_each_works(page, client, tiny, tmp_path):
    paths = client.get("/openapi.json", AUTHORIZED).json()["paths"]
    assert len(page.texts(".route")) == sum(map(len, paths.values()))
    enter_keys(page)
    adapter = lora.write_adapter(tiny, tmp_path, rank=4)
    for path, methods in paths.items():
        for method, operation in methods.items():
            route = f"[id='{method.upper()}-{path}']"
            assert operation["x-examples"], route
            for index, example in enumerate(operation["x-examples"]):
                status, reply = page.evaluate(f"({RUN_EXAMPLE})(...{json.dumps([route, index, str(adapter)])})")
                assert status.startswith("Status 200 "), (route, example["summary"], status, reply)
                assert not re.search('"error": ?[{"]', reply), (route, example["summary"], reply)
    assert page.evaluate("document.querySelector('.output img').naturalWidth") == 256
    assert page.texts(".cause:visible") == []
    assert page.fits_a_phone()
    assert ADMIN not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_it_opens_without_a_key_and_says_which_key_is_missing_or_wrong(page):
    page.activate(f"{CHAT} > summary")
    page.wait_for(f"{CHAT} .run", "Run")
    page.activate(f"{CHAT} .run")
    assert outcome(page, CHAT)[0].endswith("Enter an API key at the top.")
    page.fill("#key", "wrong")
    page.press("Enter")
    page.wait_for("#served", "The server refused that API key.")
    page.fill("#key", KEY)
    page.fill("#admin-key", "wrong")
    page.fill("#filter", "launches a model")
    route = "[id='POST-/v1/models']"
    assert page.texts(".route:visible > summary > code") == ["/v1/models"]
    page.activate(f"{route} > summary")
    page.wait_for(f"{route} .run", "Run")
    page.activate(f"{route} .run")
    assert "The admin key is wrong." in outcome(page, route)[0]


def test_an_edited_example_runs_and_copies_and_its_fields_are_listed(page, client):
    enter_keys(page)
    page.run(f"await page.goto('about:blank'); await page.goto('{client.url}/docs#POST-/v1/chat/completions')")
    wait_until(lambda: '"model": "our/chat"' in page.value(f"{CHAT} textarea"), "the example's model")
    markup = "<img src=x onerror='alert'>"
    page.fill(
        f"{CHAT} textarea", json.dumps({"messages": [{"role": "user", "content": "a"}], "guided_choice": [markup]})
    )
    page.press("Control+Enter")
    for reply in (json.loads(outcome(page, CHAT)[1]), page.run_curl(CHAT)):
        assert reply["choices"][0]["message"]["content"] == markup
    assert page.texts("main img") == []
    page.activate(f"{CHAT} .schema > summary")
    wait_until(lambda: {"messages", "temperature", "tools"} <= set(page.texts(f"{CHAT} .name")), "the fields")


def test_it_says_what_an_example_needs_and_works_under_a_prefix(page, services, tiny):
    page.open(services.serve(tiny, "--threads", 1).ready().url, "/docs")
    page.wait_for_part("#served", "(generate)")
    page.run("""await page.route("**/*", async (route) => {
        const url = route.request().url();
        if (!url.includes("/llm/")) return problems.push(`left the prefix: ${url}`) && route.abort();
        await route.fulfill({ response: await route.fetch({ url: url.replace("/llm/", "/") }) });
    });
    await page.goto(site.origin + "/llm/docs#POST-/embed")""")
    page.wait_for(".cause", "This example needs an embedding model, and the server has none.")
    page.run("await page.goto(site.origin + '/llm/docs#POST-/')")
    page.wait_for("[id='POST-/'] .run", "Run")
    page.activate("[id='POST-/'] .run")
    assert "generated_text" in outcome(page, "[id='POST-/']")[1]
