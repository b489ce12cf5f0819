"""Launching, trying and stopping models from the console, in headless Chromium."""

import json
import os
import re
import signal

import pytest

from browser import ADMIN, AS_ADMIN, AUTHORIZED, KEY, chromium
from reference import encoders, retrieval
from reference.models import edit_json, linked_copy
from reference.random_llama import CHECKPOINTS
from support import wait_until
from support.client import completion, read_reply
from support.hub import MODEL_ID, Hub
from support.process import run

STATES = ".model > .title .state"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with Hub(CHECKPOINTS["indexed-linear-rope"].write(tmp_path_factory.mktemp("hub"))) as started:
        yield started


@pytest.fixture(scope="module")
def process(module_services, tiny, hub, tmp_path_factory):
    flags = ("--served-model-name", "own", "--api-key", KEY, "--admin-key", ADMIN, "--threads", 1)
    return module_services.serve(tiny, *flags, env=hub.environment(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def page(browser, process):
    browser.open_console(process.ready().url)
    yield browser
    for name in states(process).keys() - {"own"}:
        connection = process.ready().connect()
        connection.request("DELETE", f"/v1/models/{name}", headers=AS_ADMIN)
        read_reply(connection)
    assert browser.problems() == []


def states(process):
    return {it["name"]: it["state"] for it in process.ready().get("/v1/fleet", AUTHORIZED).json()["models"]}


def launch(page, **fields):
    if not page.shows("#launch"):
        page.activate("#open-launch")
    for name, value in {**fields, "key": fields.get("key", ADMIN)}.items():
        page.fill(f"#launch [name={name}]", value)
    page.press("Enter")


def add(page, process, name, folder):
    process.ready().post("/v1/models", {"model_name": name, "model_path": str(folder)}, AS_ADMIN).json()
    page.wait_for(f"[data-try={json.dumps(name)}]", "Try")


def try_model(page, name, panel):
    page.activate(f"[data-try={json.dumps(name)}]")
    assert page.has_focus(f"#{panel} textarea")
    page.activate(f"#{panel} .run")
    wait_until(lambda: page.texts(f"#{panel}-note:is(.error, :has-text(' · '))"), "the result")
    return page.texts(f"#{panel} .score")


def rounded(scores):
    return [f"{score:.3f}" for score in scores]


def test_an_embedder_is_launched_and_tried(page, tmp_path):
    launch(page, model=encoders.RANDOM["bert-first"].write(tmp_path), served="embedder")
    page.wait_for(STATES, "ready", "ready")
    page.activate("[data-try=embedder]")
    page.fill("#embed-texts", "it's $HOME `id`\n\nthe cat")
    scores = try_model(page, "embedder", "embed")
    first, second = (item["embedding"] for item in page.run_curl("#embed")["data"])
    assert scores == rounded([1, sum(a * b for a, b in zip(first, second, strict=True))])
    assert page.texts("#embed-note")[0].startswith("96 dimensions")
    assert page.fits_a_phone()


def test_each_other_encoder_has_a_panel_and_a_command_that_gives_the_same(page, process, tmp_path):
    add(page, process, "ranker", encoders.RANDOM["bert-reranker"].write(tmp_path / "ranker"))
    add(page, process, "classifier", encoders.RANDOM["roberta-classifier"].write(tmp_path / "classifier"))
    add(page, process, "our/tagger", retrieval.write("bert-tags", tmp_path / "tagger"))
    assert page.texts("#tasks button") == ["Chat", "Complete", "Rerank", "Classify", "Label tokens"]
    scores = try_model(page, "ranker", "rerank")
    assert scores == rounded(it["relevance_score"] for it in page.run_curl("#rerank")["results"]) != []
    for name, panel in [("classifier", "classify"), ("our/tagger", "token_classify")]:
        scores = try_model(page, name, panel)
        assert scores == rounded(it["score"] for it in page.run_curl(f"#{panel}")) != []


def test_a_model_without_a_chat_template_is_offered_for_completion(page, process, tiny, tmp_path):
    edit_json(linked_copy(tiny, tmp_path) / "tokenizer_config.json", drop=("chat_template",))
    add(page, process, "base", tmp_path)
    assert (page.texts("#chat-model option"), page.texts("#complete-model option")) == (["own"], ["own", "base"])
    page.activate("[data-try=base]")
    page.fill("#complete-temperature", 0)
    page.fill("#complete-max-tokens", 8)
    try_model(page, "base", "complete")
    reply = page.run_curl("#complete")
    assert (reply["model"], page.texts(".continuation")) == ("base", [reply["choices"][0]["text"]])


def test_a_launch_that_fails_says_why_beside_its_values_and_can_be_corrected(page, process, tiny):
    launch(page, model="example/absent", served="second", replicas=1)
    page.wait_for_part("#launch .error", "the hub does not know it")
    values = [page.value(f"#launch [name={name}]") for name in ("model", "served", "replicas")]
    assert (page.shows("#launch"), values) == (True, ["example/absent", "second", "1"])
    assert page.texts("#health") == ["Healthy"]
    launch(page, model=tiny)
    wait_until(lambda: not page.shows("#launch"), "the launch")
    assert states(process) == {"own": "ready", "second": "ready"}


def test_a_download_shows_its_bytes_can_be_cancelled_and_leaves_the_fleet_healthy(page, process, hub):
    sizes = [len(content) for name, content in sorted(hub.files.items()) if name.endswith(".safetensors")]
    done, total = sizes[0] // 2, sum(sizes)
    stage = f"Step 2 of 3: downloading, {round(done / 1024)} KiB of {round(total / 1024)} KiB ({100 * done // total}%)"
    hub.flowing.clear()
    launch(page, model=MODEL_ID)
    page.wait_for(".launching p", stage, stage)
    assert (page.texts("#health"), page.texts("#chat-model option")) == (["Healthy"], ["own"])
    progress = process.ready().get(f"/v1/models/{MODEL_ID}/progress", AUTHORIZED).json()
    assert progress["download"] == {"done_bytes": done, "total_bytes": total}
    assert progress["progress"] == pytest.approx(done / total / 2)

    page.activate("#launch .cancel")
    wait_until(lambda: not page.shows("#launch"), "the launch to be cancelled")
    assert states(process) == {"own": "ready"}
    launch(page)
    page.wait_for_part("#launch .launching", "downloading")
    page.activate("#launch .leave")
    hub.flowing.set()
    page.wait_for(STATES, "ready", "ready")


def test_cancel_stops_nothing_and_is_not_offered_once_it_is_too_late(page, process, tiny):
    add(page, process, "second", tiny)
    launch(page, model="example/any", replicas=-1)
    page.activate("#launch .cancel")
    for leave in (lambda: page.activate("#stop .leave"), lambda: page.press("Escape")):
        page.activate("[data-stop=second]")
        page.fill("#stop [name=key]", ADMIN)
        assert page.texts("#stop .leave") == ["Cancel"]
        leave()
        assert not page.shows("#stop")

    client, shard = process.ready(), process.find("started a shard", model="second")[-1]["pid"]
    assert client.post("/v1/completions", completion("Hi", 1, model="second"), AUTHORIZED).status == 200
    os.kill(shard, signal.SIGSTOP)
    request = client.send("/v1/completions", completion("Hi", 1, model="second"), AUTHORIZED)
    page.wait_for("[data-key=Queue] b", "0", "1")
    # The launch form still holds its invalid number.
    assert page.value("#launch [name=replicas]") == "-1"
    page.activate("[data-stop=second]")
    page.fill("#stop [name=key]", ADMIN)
    page.press("Enter")
    page.wait_for(STATES, "ready", "stopping")
    assert (page.texts("#stop button:visible"), page.texts("#health")) == (["Close"], ["Healthy"])
    os.kill(shard, signal.SIGCONT)
    assert read_reply(request).status == 200
    page.wait_for(".model h3", "own")


def test_a_name_that_no_url_can_hold_is_refused(page, process, tiny):
    launch(page, model=tiny, served="..")
    page.wait_for_part("#launch .error", 'a model cannot be named ".."')
    for names in ({"model_uid": "."}, {"model_uid": "a/../own"}, {"model_name": ".."}):
        reply = process.ready().post("/v1/models", {"model_name": "m", "model_path": str(tiny), **names}, AS_ADMIN)
        assert "cannot be named" in reply.json(400)["detail"]
    assert states(process) == {"own": "ready"}
    launched = run("models", "--url", process.ready().url, "--admin-key", ADMIN, "launch", f"{tiny}/.")
    assert launched.stdout == f"{tiny.name}\n"


def test_such_a_name_in_a_state_file_still_opens_and_can_be_stopped(page, services, tiny, tmp_path):
    saved = {"name": "..", "request": {"model_name": "m", "model_path": str(tiny), "model_uid": ".."}}
    (tmp_path / "models.json").write_text(json.dumps({"version": 1, "models": [saved]}))
    url = services.serve(tiny, "--state-dir", tmp_path, "--admin-key", ADMIN, "--threads", 1).ready().url
    page.open_console(url)
    page.wait_for(STATES, "ready", "ready")
    page.activate("[data-stop='..']")
    page.fill("#stop [name=key]", ADMIN)
    page.press("Enter")
    page.wait_for_part("#stop .error", "shardfleet models stop ..")
    assert run("models", "--url", url, "--admin-key", ADMIN, "stop", "..").returncode == 0
    page.wait_for(STATES, "ready")


def test_it_says_which_key_is_wrong(page, process):
    launch(page, model="example/any", key="wrong")
    page.wait_for_part("#launch .error", "The admin key is wrong.")
    launch(page, key=KEY)
    page.wait_for_part("#launch .error", "That is an API key.")
    page.press("Escape")
    page.activate("[data-stop=own]")
    page.fill("#stop [name=key]", "wrong")
    page.press("Enter")
    page.wait_for_part("#stop .error", "The admin key is wrong.")
    assert (page.texts("#stop button:visible"), states(process)) == (["Stop", "Cancel"], {"own": "ready"})


def test_with_no_admin_key_it_says_how_to_launch_and_with_no_server_that_figures_are_stale(page, services, tiny):
    server = services.serve(tiny, "--threads", 1)
    page.open_console(server.ready().url)
    assert (page.shows("#open-launch"), page.texts("[data-stop]")) == (False, [])
    assert "start the server with --admin-key" in page.texts("#admin-off:visible")[0]
    assert re.fullmatch(r"(over the last \d+ s,){3}now,now", ",".join(page.texts(".chart .period")))
    periods = "[...document.querySelectorAll('.replica .period')].map((it) => it.innerText)"
    assert page.evaluate(periods) == ["Now", "Since it started"]

    server.kill()
    page.wait_for("#health", "Unreachable")
    assert re.match(r"The server is not answering\..* stale: they are from \d", page.texts("#stale:visible")[0])
    assert [text.startswith("stale, from ") for text in page.texts(".chart .period")] == [True] * 5
    assert page.evaluate(periods) == ["When last seen", "Since it started"]
    page.say("Hello")
    assert page.reply()[1].startswith("The server cannot be reached. Check that it is running")


def test_with_every_model_stopped_no_figure_is_left(page, services, tiny):
    client = services.serve(tiny, "--served-model-name", "only", "--admin-key", ADMIN, "--threads", 1).ready()
    page.open_console(client.url)
    wait_until(lambda: client.complete("Hi", 4) and "\N{EN DASH}" not in page.texts(".chart b"), "every figure")
    page.activate("[data-stop=only]")
    page.fill("#stop [name=key]", ADMIN)
    page.press("Enter")
    page.wait_for("#models", "No model is being served.")
    assert (set(page.texts(".chart b")), set(page.texts(".chart .period"))) == ({"\N{EN DASH}"}, {"no model"})
    assert page.texts("#health") == ["Not serving"]
