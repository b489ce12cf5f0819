"""Images under load and through crashes: steps are shared, and the image is always the same."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gpu_check.flux import SMALL
from support import in_parallel
from support.fleet import Fleet
from support.images import QUICK, ROUTE, draw, events
from support.redis import Redis

# A second or two of work, in many steps.
LONG = {"size": "128x128", "max_sequence_length": 200, "num_inference_steps": 40}
ONE_THREAD = ("--threads", 1)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return SMALL.write(tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="module")
def server(module_services, pipeline):
    return module_services.serve(pipeline)


@pytest.fixture(scope="module")
def expected(server):
    return draw(server.ready(), **LONG)[0]


def outlives(client, crash):
    """The image of a stream that `crash` interrupts. Its steps must each be reported once."""
    sent = []
    for event in events(client, **LONG):
        sent.append(event)
        if event.get("step") == 2:
            crash()
    assert [event["step"] for event in sent[:-1]] == list(range(LONG["num_inference_steps"] + 1))
    return sent[-1]["b64_json"]


def test_images_do_not_change_with_load(server):
    client = server.ready()
    requests = [{"prompt": f"boat {at % 3}", "seed": at, "size": f"{16 + 16 * (at % 4)}x32"} for at in range(12)]
    assert in_parallel(lambda it: draw(client, **it), requests) == [draw(client, **it) for it in requests]


def test_a_short_request_passes_a_long_one_which_stops_when_its_client_leaves(server):
    client = server.ready()
    with closing(events(client, **LONG | {"num_inference_steps": 200, "n": 16})) as long:
        next(long)
        draw(client)
        assert client.replica()["running"] == 1
        with server.frozen():
            long.close()
            client.wait_for_idle()
            steps = client.replica()["steps"]
    draw(client)
    # The step that was running and one that closes it; then six stages, and perhaps the step that closes those.
    assert client.replica()["steps"] - steps <= 2 + 7
    server.event("request", path=ROUTE, outcome="cancelled")


def test_a_rank_dies_and_the_image_is_the_same(services, pipeline):
    server = services.serve(pipeline, "--num-shard", 2, *ONE_THREAD)
    client = server.ready()
    assert [outlives(client, lambda: os.kill(server.shard_pids()[1], signal.SIGKILL))] == draw(client, **LONG)
    assert client.replica()["restarts"] == 1


def test_one_request_spreads_over_replicas_and_a_random_seed_survives_one(services, pipeline):
    server = services.serve(pipeline, "--replicas", 2, *ONE_THREAD)
    client = server.ready()
    client.wait_for_replicas(2)
    [victim] = server.shard_pids(0)
    os.kill(victim, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(client.post, ROUTE, QUICK | {"n": 2, "seed": None})
        client.wait_for_replica(running=1)
        os.kill(victim, signal.SIGKILL)
        images = reply.result().json()["data"]
    assert draw(client, n=2, seed=[image["seed"] for image in images]) == [image["b64_json"] for image in images]


def test_another_router_forwards_an_image_and_goes_on_when_the_owner_dies(services, pipeline, expected):
    owner, other = Fleet(services, pipeline, services.enter_context(Redis())).owner_and_other()
    client = other.ready()
    assert client.post(ROUTE, QUICK | LONG | {"response_format": "url"}).json()["data"][0]["url"].endswith(expected)
    assert outlives(client, owner.kill) == expected
