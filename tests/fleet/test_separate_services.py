"""`shardfleet router` and `shardfleet shard`, joined over TCP without a launcher."""

import pytest

from support import free_ports, wait_until
from support.client import ENDLESS, completion

SEEDED = {"temperature": 1, "seed": 7, "logprobs": 1}
TOKEN = ("--cluster-token", "made-up-for-this-test")


class Cluster:
    """Two ranks and any number of routers, with addresses chosen before any of them starts."""

    def __init__(self, services, model):
        self.services, self.model = services, model
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]

    def shard(self, rank, *flags):
        place = ("--rank", rank, "--num-shard", 2, "--listen", self.addresses[rank], "--master-addr", self.addresses[0])
        process = self.services.start("shard", "--model-id", self.model, *place, "--threads", 1, *flags)
        process.event("listening")
        return process

    def shards(self, *flags):
        return [self.shard(rank, *flags) for rank in range(2)]

    def router(self, *flags):
        shards = ",".join(reversed(self.addresses))  # The order does not matter.
        process = self.services.start("router", "--model-id", self.model, "--shards", shards, "--port", 0, *flags)
        process.listening()
        return process


@pytest.fixture(scope="module")
def expected(module_services, tiny):
    return module_services.serve(tiny, "--num-shard", 2).ready().complete("Hello", 20, **SEEDED)


@pytest.mark.parametrize("order", [("router", 1, 0), (0, "router", 1), (1, 0, "router")], ids=str)
def test_services_start_in_any_order(services, tiny, expected, order):
    cluster, router = Cluster(services, tiny), None
    for name in order:
        if router:
            client = router.listening()
            assert (client.health(), client.get("/livez").status) == (503, 200)
            assert client.post("/v1/completions", completion("Hi", 1)).status == 503
        if name == "router":
            router = cluster.router(*TOKEN)
        else:
            cluster.shard(name, *TOKEN)
    assert router.ready().complete("Hello", 20, **SEEDED) == expected
    assert TOKEN[1] not in router.log


@pytest.mark.parametrize("flags", [(), ("--cluster-token", "another")], ids=["missing", "wrong"])
def test_a_router_needs_the_shards_token(services, tiny, flags):
    cluster = Cluster(services, tiny)
    cluster.shards(*TOKEN)
    assert "--cluster-token" in cluster.router(*flags).refusal()


def test_a_rank_needs_the_token_to_join(services, tiny):
    cluster = Cluster(services, tiny)
    cluster.shard(0, *TOKEN)
    assert "--cluster-token" in cluster.shard(1).refusal()


@pytest.mark.parametrize("command", [["shard", "--rank", 0, "--num-shard", 1], ["tokenizer"]], ids=lambda c: c[0])
def test_facing_other_hosts_needs_a_token(services, tiny, command):
    process = services.start(*command, "--model-id", tiny, "--listen", "0.0.0.0:0")
    assert "--cluster-token" in process.refusal()
    assert not process.find("listening")


def test_ranks_that_disagree_say_so(services, tiny):
    cluster = Cluster(services, tiny)
    cluster.shard(0, "--dtype", "float16")
    log = cluster.shard(1, "--dtype", "float32").refusal()
    assert "dtype" in log or "float16" in log


def test_a_higher_epoch_fences_a_lower_one(services, tiny, expected):
    cluster = Cluster(services, tiny)
    cluster.shards()
    old = cluster.router("--epoch", 1)
    old_client = old.ready()
    assert old_client.complete("Hello", 20, **SEEDED) == expected

    new = cluster.router("--epoch", 2).ready()
    wait_until(lambda: old_client.health() != 200, "the old router to lose its shards")
    late = cluster.router("--epoch", 1)
    late.wait_for_log(lambda: "epoch" in late.log, "the refusal")
    assert new.complete("Hello", 20, **SEEDED) == expected
    assert 200 not in (old_client.health(), late.listening().health())
    assert (new.replica()["restarts"], late.find("ready")) == (0, [])


def test_a_router_with_too_few_addresses_displaces_nobody(services, tiny):
    cluster = Cluster(services, tiny)
    cluster.shards()
    client = cluster.router().ready()
    mistyped = services.start("router", "--model-id", tiny, "--shards", cluster.addresses[0], "--port", 0)
    assert "the group has 2 ranks" in mistyped.refusal()
    assert (client.health(), client.replica()["restarts"]) == (200, 0)


def test_a_fenced_router_returns_when_its_successor_has_gone(services, tiny, expected):
    cluster = Cluster(services, tiny)
    cluster.shards()
    old, new = cluster.router().ready(), cluster.router()
    new.ready()
    wait_until(lambda: old.health() != 200, "the old router to be fenced")
    new.kill()
    wait_until(lambda: old.health() == 200, "the old router to return")
    assert old.complete("Hello", 20, **SEEDED) == expected


def test_a_service_says_which_address_it_is_waiting_for(services, tiny):
    cluster = Cluster(services, tiny)
    router, follower = cluster.router(), cluster.shard(1)
    router.wait_for_log(lambda: f"cannot reach {cluster.addresses[0]}" in router.log, "the missing shard")
    follower.wait_for_log(lambda: f"--master-addr {cluster.addresses[0]}" in follower.log, "the missing rank 0")


def test_shards_outlive_a_router_that_dies_in_the_middle_of_a_stream(services, tiny, expected):
    cluster = Cluster(services, tiny)
    shards = cluster.shards()
    for _ in range(3):
        router = cluster.router()
        client = router.ready()
        assert client.complete("Hello", 20, **SEEDED) == expected
        client.stream("Hi", ENDLESS).wait_for_tokens(10)
        router.kill()
    assert [shard.popen.poll() for shard in shards] == [None, None]


def test_a_stream_waits_for_shards_that_something_else_restarts(services, unhurried):
    cluster = Cluster(services, unhurried)
    shards = cluster.shards()
    client = cluster.router().ready()
    expected = client.complete("Once upon a time", 200, **SEEDED)
    stream = client.stream("Once upon a time", 200, **SEEDED).wait_for_tokens(5)
    shards[1].kill()
    assert shards[0].exit_status() > 0, "the group is the unit of failure"
    wait_until(lambda: client.health() == 503, "/health to fail")
    assert stream.open
    cluster.shards()
    assert stream.result() == expected


def test_a_stream_gets_an_error_if_its_shards_stay_away(services, unhurried):
    cluster = Cluster(services, unhurried)
    shards = cluster.shards()
    stream = cluster.router("--restart-timeout", 1).ready().stream("Hello", ENDLESS).wait_for_tokens(1)
    shards[0].kill()
    assert stream.failure().startswith("error event")
