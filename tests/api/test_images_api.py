"""Images through OpenAI's, Xinference's and Hugging Face's clients, and through gRPC."""

import base64
import json

import grpc
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from openai.types import ImageGenCompletedEvent, ImagesResponse
from xinference_client import RESTfulClient

from gpu_check.flux import SMALL
from support.images import QUICK, ROUTE, draw, events, pixels
from support.process import run
from support.reflection import ReflectionClient
from support.telemetry import Collector, Scrape

EXTRA = {"seed": 1, "max_sequence_length": 16}
SERVICE = "shardfleet.v1.ImageGeneration"


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return SMALL.write(tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="module")
def client(module_services, pipeline):
    return module_services.serve(pipeline, "--served-model-name", "flux", "--max-image-size", "128x128").ready()


@pytest.fixture(scope="module")
def expected(client):
    return draw(client, size="48x32")[0]


@pytest.fixture(scope="module")
def sdk(client):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0)


def test_openai_s_client(client, sdk, expected):
    reply = sdk.images.generate(model="flux", prompt="a boat", size="48x32", n=2, extra_body=EXTRA)
    assert pixels(reply.data[0].b64_json).shape == (32, 48, 3)
    assert reply.data[0].b64_json == expected != reply.data[1].b64_json
    assert reply.data[0].url == f"data:image/png;base64,{expected}"
    # T5 has "▁a", "▁", four letters and its end. Each image has 6 tokens and takes 4 steps.
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.size) == (7, 2 * 6 * 4, "48x32")
    for form, other in (("url", "b64_json"), ("b64_json", "url")):
        [image] = ImagesResponse.model_validate(client.post(ROUTE, QUICK | {"response_format": form}).json()).data
        assert (bool(getattr(image, form)), getattr(image, other)) == (True, None)
    assert sdk.images.generate(prompt="a boat", size="auto", quality="standard", style="vivid").size == "128x128"
    with pytest.raises(openai.BadRequestError, match="multiples of 16") as refusal:
        sdk.images.generate(prompt="a boat", size="1024x1024")
    assert refusal.value.param == "size"


def test_each_format_holds_the_same_image(client, expected):
    def made(**fields):
        [image] = client.post(ROUTE, QUICK | {"size": "48x32"} | fields).json()["data"]
        assert image["url"].startswith(f"data:image/{fields['output_format']};base64,")
        return len(image["url"]), np.abs(pixels(image["url"]) - pixels(expected)).mean()

    assert made(output_format="webp")[1] == 0
    best, worse = made(output_format="jpeg"), made(output_format="jpeg", output_compression=0)
    assert worse[0] < best[0]
    assert best[1] < 2 < worse[1]


def test_a_stream_reports_each_step_of_each_image(client, sdk, expected):
    sent = list(events(client, size="48x32", n=2, num_inference_steps=2))
    steps = [(event["index"], event.get("step", "done")) for event in sent]
    assert steps == [(index, step) for index in (0, 1) for step in (0, 1, 2, "done")]
    assert ImageGenCompletedEvent.model_validate(sent[-1]).usage.output_tokens == 6 * 2
    call = sdk.images.with_raw_response.generate(
        prompt="a boat", size="48x32", stream=True, partial_images=2, extra_body=EXTRA
    )
    assert "no partial images" in call.headers["x-shardfleet-warning"]
    assert [event.b64_json for event in call.parse() if event.type == "image_generation.completed"] == [expected]


def test_seeds_and_lists_of_prompts(client):
    first, second = draw(client, seed=5)[0], draw(client, seed=6, prompt="the sun")[0]
    assert draw(client, seed=[5, 6], prompt=["a boat", "the sun"]) == [first, second]
    assert draw(client, seed=5, prompt="a boat \n") == draw(client, seed=5.0) == [first]
    random = client.post(ROUTE, QUICK | {"seed": -1, "n": 3}).json()["data"]
    assert len({image["b64_json"] for image in random}) == 3
    assert draw(client, seed=random[2]["seed"]) == [random[2]["b64_json"]]
    assert client.post(ROUTE, QUICK | {"seed": 2**64 - 1}).json()["data"][0]["seed"] == 2**64 - 1


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"size": "100x100"}, "size", "multiples of 16 from 16 to 4096, with at most 16384 pixels"),
        ({"size": "large"}, "size", "such as 128x128"),
        ({"width": 1024}, "width", "16384 pixels"),
        ({"n": 0}, "n", "from 1 to 16"),
        ({"n": 9, "prompt": ["a", "b"]}, "n", "from 1 to 8"),
        ({"num_inference_steps": 201}, "num_inference_steps", "from 1 to 200"),
        ({"kwargs": '{"num_inference_steps": 0}'}, "num_inference_steps", "from 1 to 200"),
        ({"kwargs": "{'seed': 1}"}, "kwargs", "is not JSON"),
        ({"kwargs": "[]"}, "kwargs", "object"),
        ({"guidance_scale": -1}, "guidance_scale", "from 0 to 100"),
        ({"max_sequence_length": 513}, "max_sequence_length", "from 1 to 512"),
        ({"prompt": "x" * 20}, "prompt", "has 22 tokens, but `max_sequence_length` is 16"),
        ({"prompt": "x " * 50_000}, "prompt", "has 100001 tokens"),
        ({"kwargs": '{"lora_name": "style"}'}, "lora_name", "not supported"),
        ({"prompt": " "}, "prompt", "empty"),
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": [1]}, "prompt", "a list of texts"),
        ({"seed": -2}, "seed", "or -1"),
        ({"seed": [1, 2], "n": 3}, "seed", "has 2 seeds"),
        ({"output_format": "gif"}, "output_format", "webp"),
        ({"negative_prompt": "blurry"}, "negative_prompt", "not supported"),
        ({"background": "transparent"}, "background", "not supported"),
        ({"quality": "hd", "stream": True}, "quality", "not supported"),
    ],
    ids=lambda it: str(it)[:40],
)
def test_a_bad_request_is_told_what_is_allowed_and_costs_no_step(client, fields, param, words):
    client.wait_for_idle()
    before = Scrape(client).sum("shardfleet_prompt_tokens_total")
    error = client.post(ROUTE, QUICK | fields).json(400)["error"]
    assert (error["param"], words in error["message"]) == (param, True), error
    assert Scrape(client).sum("shardfleet_prompt_tokens_total") == before


def test_auto_truncate_cuts_a_prompt_and_the_suggested_command_draws(services, pipeline):
    server = services.serve(pipeline, "--auto-truncate")
    assert server.ready().post(ROUTE, QUICK | {"prompt": "x" * 20}).json()["usage"]["input_tokens"] == 16
    server.wait_for_log(lambda: f"{ROUTE} -o image.json" in server.log, "the suggestion")


def test_other_routes_say_what_the_model_is_for(client):
    for route, body in (("/v1/completions", {"prompt": "a"}), ("/v1/embeddings", {"input": "a"})):
        assert f"it makes images, at {ROUTE}" in client.post(route, body).json(400)["error"]["message"]
    assert client.get("/v1/models/flux").json()["max_model_len"] == 512
    assert client.get("/info").json()["model_pipeline_tag"] == "text-to-image"
    assert client.get("/v1/fleet").json()["models"][0]["task"] == "image"


def test_huggingface_hub(client, expected):
    hub = InferenceClient(client.url)
    image = hub.text_to_image("a boat", width=48, height=32, seed=1, extra_body={"max_sequence_length": 16})
    assert (image.format, np.asarray(image).tolist()) == ("PNG", pixels(expected).tolist())
    with pytest.raises(BadRequestError, match="from 1 to 200"):
        hub.text_to_image("a boat", num_inference_steps=1000)
    connection = client.send("/", {"inputs": "a boat", "parameters": QUICK}, {"Accept": "image/jpeg"})
    assert connection.getresponse().read().startswith(b"\xff\xd8\xff")
    connection.close()


def test_xinference_s_client_launches_beside_a_language_model_and_draws(services, tiny, pipeline):
    server = services.serve(tiny, "--admin-key", "key", "--max-total-tokens", 256).ready()
    assert "cannot make images" in server.post(ROUTE, QUICK).json(400)["detail"]
    xinference = RESTfulClient(server.url, api_key="key")
    keys = {
        "model_type": "image",
        "model_path": str(pipeline),
        "cpu_offload": True,
        "quantize_text_encoder": "text_encoder_2",
    }
    with pytest.raises(RuntimeError, match="gguf_model_path"):
        xinference.launch_model("FLUX.1-schnell", **keys, gguf_model_path="flux.gguf")
    model = xinference.get_model(xinference.launch_model("FLUX.1-schnell", **keys))
    images = model.text_to_image("a boat", n=2, size="48*32", num_inference_steps=2, **EXTRA)["data"]
    assert [image["url"].partition(",")[2] for image in images] == draw(
        server, size="48x32", n=2, num_inference_steps=2
    )
    with pytest.raises(RuntimeError, match="multiples of 16"):
        model.text_to_image("a boat", size="50*50")
    assert InferenceClient(server.url).text_to_image("a boat", width=16, height=32).size == (16, 32)
    assert len(server.complete("Hi", 3).ids) == 3


def test_grpc(client, expected):
    request = {"prompt": "a boat", "width": 48, "height": 32, "seeds": [1], "max_sequence_length": 16}
    with ReflectionClient(client.address, SERVICE) as rpc:
        first, second = rpc.call("GenerateImages", **request, n=2)["images"]
        assert (first["data"], first["media_type"], second["index"]) == (expected, "image/png", 1)
        *steps, last = rpc.stream("GenerateImagesStream", request | {"output_format": "webp"})
        assert [event["progress"]["step"] for event in steps] == [0, 1, 2, 3, 4]
        assert (pixels(base64.b64decode(last["image"]["data"])) == pixels(expected)).all()
        with pytest.raises(grpc.RpcError, match="from 1 to 16") as refusal:
            rpc.call("GenerateImages", **request, n=17)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_keys_quotas_metrics_and_traces(services, pipeline):
    collector, trace = services.enter_context(Collector()), "ab" * 16
    flags = ("--api-key", "key", "--key-tokens-per-minute", 30, "--otlp-endpoint", collector.url)
    server = services.serve(pipeline, *flags)
    client, headers = server.ready(), {"Authorization": "Bearer key", "traceparent": f"00-{trace}-{'cd' * 8}-01"}
    assert client.post(ROUTE, QUICK).status == 401
    assert client.post(ROUTE, QUICK | {"num_inference_steps": 50}, headers).json()["usage"]["total_tokens"] == 207
    assert (
        client.post(ROUTE, QUICK, {"Authorization": "Bearer key"}).json(429)["error"]["code"] == "rate_limit_exceeded"
    )
    assert server.event("request", path=ROUTE, outcome="ok")["prompt_tokens"] == 7
    metrics = client.get("/metrics", headers).text
    assert [line.split()[-1] for line in metrics.splitlines() if line.startswith("shardfleet_generated_images")] == [
        "1"
    ]
    phases = ["tokenize", "queue", "encode", "denoise", "decode"]
    assert [span.name for span in collector.trace(trace, *phases) if span.name in phases] == phases


def test_bench(client):
    load = ("--image-size", "32x32", "--image-steps", 2, "--requests", 3, "--concurrency", 2)
    result = run("bench", "--url", client.url, *load, "--json")
    [report] = json.loads(result.stdout)["workloads"]
    assert (report["requests"], report["failed"], report["shape"]) == (3, 0, "images of 32x32 in 2 steps")
    assert report["figure"]["unit"] == "images/min"
    assert report["figure"]["value"] == pytest.approx(60 * report["requests_per_second"])
    assert "this one makes images" in run("bench", "--url", client.url, "--workload", "single").stderr
