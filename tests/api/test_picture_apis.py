"""Pictures through each API and real clients, their limits, and fetching them from a server on loopback."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import grpc
import openai
import pytest

from reference.models import edit_json
from reference.pictures import data_url, png, request, scene, write
from support.process import run
from support.recorded import chat, outcome
from support.reflection import ReflectionClient

FILE, PAYLOAD_LIMIT = png(scene(40, 24)), 200_000
BASE64, URL = base64.b64encode(FILE).decode(), data_url(FILE)
GREEDY = {"model": "m", "temperature": 0}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        port = self.server.server_port
        moves = {"/moved": "/a.png", "/away": f"http://localhost:{port}/secret", "/loop": "/loop"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/absent" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write({"/a.png": FILE, "/large": FILE + bytes(PAYLOAD_LIMIT)}.get(self.path, b"a private page"))

    def log_message(self, *_):
        """Requests are recorded instead."""


@pytest.fixture(scope="module")
def files():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write("idefics3", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(module_services, model):
    flags = ("--allowed-media-domains", "files.example", "127.0.0.1", "--limit-mm-per-prompt.image", 6)
    return module_services.serve(model, *flags, "--served-model-name", "m", "--payload-limit", PAYLOAD_LIMIT).ready()


@pytest.fixture(scope="module")
def expected(client):
    reply = chat(client, [["See ", FILE, " here"]], ignore_eos=False)
    assert reply["choices"] != outcome(client, [["See ", scene(40, 24, 1), " here"]], ignore_eos=False)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def refusal(client, *items, status=400):
    return client.post("/v1/chat/completions", request([list(items)])).json(status)["error"]["message"]


def test_responses(client, expected):
    responses = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused").responses
    text = [{"type": "input_text", "text": it} for it in ("See ", " here")]
    asked = [{"role": "user", "content": [text[0], {"type": "input_image", "image_url": URL}, text[1]]}]
    reply = responses.create(input=asked, max_output_tokens=6, **GREEDY)
    assert (reply.output_text, reply.usage.input_tokens) == expected
    assert responses.input_tokens.count(input=asked, model="m").input_tokens == expected[1]
    after = responses.create(input="And?", previous_response_id=reply.id, max_output_tokens=1, **GREEDY)
    assert after.usage.input_tokens_details.cached_tokens >= expected[1] // 16 * 16


def test_messages(client, expected):
    messages = anthropic.Anthropic(base_url=client.url, api_key="unused").messages
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    asked = [{"role": "user", "content": [{"type": "text", "text": "See "}, image, {"type": "text", "text": " here"}]}]
    reply = messages.create(messages=asked, max_tokens=6, model="m", extra_body={"temperature": 0})
    assert (reply.content[0].text, messages.count_tokens(messages=asked, model="m").input_tokens) == expected

    def with_result(*content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
        return messages.count_tokens(messages=[{"role": "user", "content": "Go"}, call, result], model="m").input_tokens

    # Six tiles and the whole, of nine tokens and two tags each; three newlines; and a last tag.
    assert with_result(image) - with_result() == 7 * 11 + 3 + 1


def test_grpc_and_the_terminal(client, expected, tmp_path):
    def generate(content, offset):
        message = {"role": "user", "content": content, "pictures": [{"data": BASE64, "offset": offset}]}
        with ReflectionClient(client.address) as rpc:
            return rpc.call(
                "Generate", messages={"messages": [message]}, sampling={"temperature": 0}, stopping={"max_tokens": 6}
            )

    assert generate("See  here", 4)["text"] == expected[0]
    with pytest.raises(grpc.RpcError, match="between characters"):
        generate("é", 1)
    (tmp_path / "my picture.png").write_bytes(FILE)
    flags = ("chat", "--url", client.url, "--temperature", 0, "--max-tokens", 6)
    attached, plain = (run(*flags, stdin=f"{first}Hi\n") for first in (f"/image '{tmp_path}/my picture.png'\n", ""))
    assert (attached.returncode, plain.returncode) == (0, 0)
    assert attached.stdout != plain.stdout
    assert "cannot read" in run(*flags, stdin="/image absent.png\n").stderr


def test_a_data_url_as_clients_write_it(client):
    wrapped = "\r\n".join(BASE64[at : at + 76] for at in range(0, len(BASE64), 76)).rstrip("=")
    for url in (f"data:image/jpeg;base64,{wrapped}\n", f" DATA:;charset=utf-8;BASE64,{BASE64}"):
        assert outcome(client, [[(url,)]]) == outcome(client, [[FILE]])


def test_a_string_reaches_a_template_that_takes_only_parts(client):
    as_string = client.chat("Hello", max_tokens=1, return_token_ids=True).json()
    assert as_string["prompt_token_ids"] == chat(client, [["Hello"]])["prompt_token_ids"]
    assert len(as_string["prompt_token_ids"]) == len("<user: Hello><assistant:")


@pytest.mark.parametrize(
    ("items", "words"),
    [
        (
            [png(scene(1, 1), size=(9000, 9000))],
            "`messages[0].content[0]` has 9000 by 9000 pixels, but at most 67108864",
        ),
        (["A", png(scene(201, 1))], "`messages[0].content[1]` has 201 by 1 pixels"),
        ([png(scene(1, 1), size=(50, 50))], "cannot be decoded"),
        ([FILE[:-200]], "cannot be decoded"),
        ([b"<svg/>"], "is not a PNG, JPEG, WebP or GIF"),
        ([b""], "is not a PNG, JPEG, WebP or GIF"),
        ([("data:image/png;base64,*",)], "is not valid base64"),
        ([(BASE64,)], "not a data, http or https URL"),
        ([("file:///a.png",)], "not a data, http or https URL"),
        ([FILE] * 7, "is one of 7 pictures, but at most 6 are allowed"),
        # These could not be decoded, so their cost was known before that.
        ([png(scene(1, 1), size=(50, 50))] * 6, "has pictures of 540 tokens, but at most 511 are allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_refused_by_name(client, items, words):
    assert words in refusal(client, *items)


def test_truncating_keeps_whole_tiles(client):
    turns = [[scene(24, 24, 1), FILE, "Well?"]]
    whole = chat(client, turns)["prompt_token_ids"]
    # The last tile is followed by a tag, the question and twelve tokens of the template.
    for keep, kept in [(27, 27), (26, 18), (100, 99)]:
        assert chat(client, turns, truncate_prompt_tokens=keep)["prompt_token_ids"] == whole[-kept:]
    other = [[scene(24, 24, 2), FILE, "Well?"]]
    assert outcome(client, turns, truncate_prompt_tokens=99) == outcome(client, other, truncate_prompt_tokens=99)


def test_a_listed_host_is_fetched_from_with_no_credentials(client, files):
    body = request([[(f"{files.url}/moved",)]])
    reply = client.post("/v1/chat/completions", body, {"Authorization": "Bearer key", "Cookie": "a=b"}).json()
    assert reply["choices"] == outcome(client, [[FILE]])
    assert {name.lower() for _, headers in files.requests for name in headers} == {"host", "accept", "user-agent"}


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/away", 'redirects to what is on the host "localhost"'),
        ("/loop", "redirects more than 5 times"),
        ("/absent", "answered 404"),
        ("/large", f"over the limit of {PAYLOAD_LIMIT} bytes"),
        ("/page", "is not a PNG"),
    ],
)
def test_a_fetch_that_fails_says_why_and_shows_nothing(client, files, path, words):
    message = refusal(client, (files.url + path,))
    assert words in message
    assert "private page" not in message
    assert "/secret" not in dict(files.requests)


@pytest.mark.parametrize(
    ("flags", "words"), [((), "--allowed-media-domains"), (("--allowed-media-domains", "localhost"), "private address")]
)
def test_nothing_else_is_fetched(services, model, files, flags, words):
    client = services.serve(model, *flags).ready()
    assert words in refusal(client, (f"http://localhost:{files.server_port}/secret",))
    assert "/secret" not in dict(files.requests)


def test_a_model_without_a_tower_in_use_says_why(services, tiny, model, tmp_path):
    edit_json(write("gemma3", tmp_path) / "preprocessor_config.json", do_pan_and_scan=True)
    for folder, flags, words in [
        (tiny, (), "takes only text"),
        (model, ("--language-model-only",), "--language-model-only"),
        (model, ("--limit-mm-per-prompt", "image=0"), "without its vision tower"),
        (tmp_path, (), "do_pan_and_scan"),
    ]:
        client = services.serve(folder, *flags, "--served-model-name", "m").ready()
        message = refusal(client, FILE)
        assert 'is a picture, but the model "m"' in message
        assert words in message
        assert "vision" not in client.get("/v1/models").json()["data"][0]["model_ability"]
        assert chat(client, [["Hi"]])["choices"]


def test_processor_settings_and_the_memory_for_pictures(services, model):
    flags = ("--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-picture-bytes", 2 * 3 * 24 * 24)
    client = services.serve(model, *flags).ready()
    assert "vision" in client.get("/v1/models").json()["data"][0]["model_ability"]
    for seed in range(4):
        assert chat(client, [[scene(40, 24, seed)]])["prompt_token_ids"].count(259) == 9
    assert "more than the 3456 bytes" in refusal(client, *(scene(40, 24, seed) for seed in range(3)))
