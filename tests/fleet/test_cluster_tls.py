"""Mutual TLS between routers, shards and tokenizers, with Python's ssl and grpc as outside peers."""

import contextlib
import re
import socket
import ssl
import subprocess
import threading

import grpc
import pytest

from support import PATIENCE, ROOT, free_ports, wait_until
from support.authority import DAY, NAME, Authority, Mount
from support.client import ENDLESS
from support.fleet import Fleet, state
from support.redis import Redis

SEEDED = {"temperature": 1, "seed": 7, "logprobs": 1}
ACCEPT, CONNECT = "cannot accept a peer", "cannot connect to a peer"
FILES = "--cluster-cert and --cluster-key and --cluster-ca"
THE_FLAGS = "--cluster-cert, --cluster-key and --cluster-ca"


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path, "fleet")


@pytest.fixture
def mount(tmp_path):
    return lambda files: Mount(tmp_path, files)


def start(services, command, model, *flags):
    """A shard or a tokenizer, and its address."""
    own = ("--device", "cpu", "--threads", 1) if command == "shard" else ()
    process = services.start(command, model, "--listen", "127.0.0.1:0", *own, *flags)
    return process, process.event("listening")["address"]


def start_router(services, model, shards, *flags):
    return services.start("router", model, "--shards", shards, "--port", 0, *flags)


def warned(process, *words):
    """Waits for a warning or an error that has all the words."""

    def found():
        lines = (str(event) for event in process.events if event["level"] in ("WARN", "ERROR"))
        return any(all(word in line for word in words) for line in lines)

    process.wait_for_log(found, f"a warning with {words}")


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def shown_certificate(address, context):
    """Raises unless the service accepts the caller, which it shows by opening HTTP/2 with its settings."""
    with connect(address) as plain, context.wrap_socket(plain, server_hostname=NAME) as secured:
        assert secured.recv(9)[3] == 4
        assert (secured.version(), secured.selected_alpn_protocol()) == ("TLSv1.3", "h2")
        return ssl.DER_cert_to_PEM_cert(secured.getpeercert(binary_form=True))


def check_health(address, files=None, token=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", NAME)]
    if files:
        credentials = grpc.ssl_channel_credentials(*(files[name].encode() for name in ("ca.crt", "tls.key", "tls.crt")))
    with grpc.secure_channel(address, credentials, options) if files else grpc.insecure_channel(address, options) as to:
        metadata = [("x-cluster-token", token)] if token else []
        return to.unary_unary("/grpc.health.v1.Health/Check")(b"", metadata=metadata, timeout=PATIENCE)


class Tap(contextlib.ExitStack):
    """Relays connections to a service, and keeps what they carry."""

    def __init__(self, target):
        super().__init__()
        self.carried, self.connections = bytearray(), 0
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                ends = self.enter_context(listener.accept()[0]), self.enter_context(connect(target))
                self.connections += 1
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def test_the_manuals_certificates_hide_every_link_of_separate_services(services, tiny, tmp_path):
    (script,) = re.findall(r"```sh\n(openssl .*?)```", (ROOT / "docs" / "security.md").read_text(), re.S)
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    tls = [f"--cluster-{flag}={tmp_path / name}" for flag, name in (("cert", "tls.crt"), ("key", "tls.key"))]
    tls.append(f"--cluster-ca={tmp_path / 'ca.crt'}")
    prompt = "words that nobody on the network may read"

    def run(*flags):
        def tapped(*arguments):
            return services.enter_context(Tap(start(services, *arguments, *flags)[1]))

        first = start(services, "shard", tiny, "--num-shard", 2, *flags)[1]
        rendezvous, leader = (services.enter_context(Tap(first)) for _ in range(2))
        follower = tapped("shard", tiny, "--num-shard", 2, "--rank", 1, "--master-addr", rendezvous.address)
        tokenizer = tapped("tokenizer", tiny)
        shards = f"{leader.address},{follower.address}"
        client = start_router(services, tiny, shards, "--tokenizer-url", tokenizer.address, *flags).ready()
        wait_until(lambda: client.health() == 200, "the tokenizer")
        reply = client.complete(prompt, 20, **SEEDED)
        # Each description of a group names its device.
        seen = [b"\x03cpu" in tap.carried for tap in (rendezvous, leader, follower)]
        return reply, [*seen, prompt.encode() in tokenizer.carried]

    (expected, in_the_clear), (reply, with_tls) = run(), run(*tls)
    assert (in_the_clear, with_tls) == ([True] * 4, [False] * 4)
    assert reply == expected


def test_routers_forward_over_tls_and_one_without_it_is_left_out(services, tiny, ca, mount):
    fleet = Fleet(services, tiny, services.enter_context(Redis()))
    tls = (*mount(Authority(ca.folder, signer=ca).issue()).flags, "--cluster-peer-name", NAME)
    # The shards of `serve` are on Unix sockets, so a router can reach them only through it.
    host = services.serve(tiny, "--served-model-name", "own", *fleet.flags, *tls)
    fleet.shard(*tls)
    expected, router = host.ready().complete("Hello", 20, model="own", **SEEDED), fleet.router(*tls).ready()
    router.wait_for_replicas(2)
    assert [router.complete("Hello", 20, model=name, **SEEDED).ids for name in ("own", "m")] == [expected.ids] * 2

    plain = fleet.router()
    warned(plain, ACCEPT, "it speaks TLS", THE_FLAGS)
    for message in (ACCEPT, CONNECT):
        warned(host, message, "it speaks plain text", THE_FLAGS)
    wait_until(lambda: str(state(plain.listening())["routers"]).count("it needs TLS") == 2, "both refusals")
    assert router.complete("Hello", 20, model="own", **SEEDED).ids == expected.ids


def test_a_router_that_the_shards_refuse_says_why_and_gives_way_at_once(services, tiny, ca, mount):
    fleet = Fleet(services, tiny, services.enter_context(Redis()))
    tls = mount(ca.issue()).flags
    fleet.shard(*tls)
    mistaken = fleet.router(*mount(Authority(ca.folder, "old").issue()).flags)
    wait_until(lambda: [each["state"] for each in mistaken.listening().replicas()] == ["refused"], "the refusal")
    assert "is not signed by a CA" in mistaken.listening().replica()["cause"]
    assert len(fleet.router(*tls).ready().complete("Hi", 2).ids) == 2
    assert "the TLS handshake failed" in mistaken.event("let go of a replica")["reason"]


def test_callers_without_tls_learn_that_it_is_needed(services, tiny, ca, mount):
    tls = mount(ca.issue()).flags
    shard, address = start(services, "shard", tiny, "--num-shard", 2, *tls)
    follower, _ = start(services, "shard", tiny, "--num-shard", 2, "--rank", 1, "--master-addr", address)
    tokenizer, tokenizer_address = start(services, "tokenizer", tiny, *tls)
    for caller in (follower, start_router(services, tiny, address)):
        assert re.search(f"it needs TLS.*{THE_FLAGS}", caller.refusal())
    warned(services.serve(tiny, "--tokenizer-url", tokenizer_address), "it needs TLS", THE_FLAGS)
    for service in (shard, tokenizer):
        warned(service, ACCEPT, "it speaks plain text", THE_FLAGS)


@pytest.mark.parametrize("fault", ["no TLS", "another CA", "a CA of the same name", "trusted one way", "another name"])
def test_both_logs_name_the_fault_once(services, tiny, ca, mount, fault):
    own, other = ca.issue(), Authority(ca.folder, "fleet" if fault == "a CA of the same name" else "other").issue()
    unsigned = "its certificate is not signed by a CA in --cluster-ca"
    untrusted = "certificate is not signed by a CA in its --cluster-ca"
    shard_flags, router_flags, shard_says, router_says = {
        "no TLS": ((), mount(own).flags, "it speaks TLS", "it speaks plain text"),
        "trusted one way": (
            mount(own).flags,
            mount(other | {"ca.crt": other["ca.crt"] + ca.root}).flags,
            unsigned,
            untrusted,
        ),
        "another name": (
            (*mount(own).flags, "--cluster-peer-name", NAME),
            mount(ca.issue("other.test")).flags,
            "its certificate lacks the name in --cluster-peer-name",
            "lacks the name in the peer's --cluster-peer-name",
        ),
    }.get(fault, (mount(own).flags, mount(other).flags, untrusted, unsigned))
    shard, address = start(services, "shard", tiny, *shard_flags)
    tap = services.enter_context(Tap(address))
    router = start_router(services, tiny, tap.address, *router_flags)
    warned(shard, ACCEPT, shard_says, "127.0.0.1")
    warned(router, CONNECT, router_says, tap.address)
    wait_until(lambda: tap.connections > 5, "the router to try again")
    assert (len(shard.find(ACCEPT)), len(router.find(CONNECT))) == (1, 1)
    assert router.listening().health() == 503


def test_outside_callers_need_a_good_certificate_and_the_token(services, tiny, ca, mount):
    files = ca.issue()
    process, address = start(services, "tokenizer", tiny, *mount(files).flags, "--cluster-token", "made-up")
    assert check_health(address, ca.issue("any.test"), "made-up") == b"\x08\x01"
    for arguments, words in (((files,), "--cluster-token"), ((None, "made-up"), "it needs TLS")):
        with pytest.raises(grpc.RpcError, match=words) as refusal:
            check_health(address, *arguments)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

    outdated = mount(files).context()
    outdated.maximum_version = ssl.TLSVersion.TLSv1_2
    foreign = Authority(ca.folder).issue() | {"ca.crt": ca.root}
    for context, alert, words in [
        (ssl.create_default_context(cadata=ca.root), "CERTIFICATE_REQUIRED", f"no certificate: give it {THE_FLAGS}"),
        (mount(foreign).context(), "UNKNOWN_CA", "is not signed by a CA in --cluster-ca"),
        (mount(ca.issue(valid=(-2 * DAY, -DAY))).context(), "CERTIFICATE_EXPIRED", "has expired: renew it"),
        (mount(ca.issue(valid=(DAY, 2 * DAY))).context(), "CERTIFICATE_EXPIRED", "is not valid yet"),
        (mount(ca.issue(usages="serverAuth")).context(), "UNSUPPORTED_CERTIFICATE", "serverAuth and clientAuth"),
        (outdated, "PROTOCOL_VERSION", "TLS 1.3"),
    ]:
        with pytest.raises(ssl.SSLError, match=alert):
            shown_certificate(address, context)
        warned(process, ACCEPT, words)


def test_a_router_sends_nothing_to_a_server_with_another_name(services, tiny, ca, mount):
    context = mount(ca.issue("other.test")).context(ssl.PROTOCOL_TLS_SERVER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        router = start_router(services, tiny, address, *mount(ca.issue()).flags, "--cluster-peer-name", NAME)
        with listener.accept()[0] as caller, pytest.raises(ssl.SSLError, match="BAD_CERTIFICATE"):
            context.wrap_socket(caller, server_side=True)
        warned(router, CONNECT, "its certificate lacks the name in --cluster-peer-name")


def test_a_certificate_that_expires_is_refused_until_it_is_renewed(services, tiny, ca, mount):
    mounted = mount(ca.issue())
    shard, address = start(services, "shard", tiny, *mounted.flags)
    # A slow machine may read a short-lived certificate too late, and then gets a longer one.
    for attempt, seconds in enumerate((3, 10, 30)):
        mounted.update(ca.issue(valid=(-DAY, seconds)))
        shard.wait_for_log(lambda seen=attempt: shard.log.count(FILES) > seen, "a look at the files")
        if shard.find(f"reloaded {FILES}"):
            break
    check = ["openssl", "x509", "-checkend", "-1", "-in", mounted.certificate]
    wait_until(lambda: subprocess.run(check, capture_output=True).returncode, "the certificate to expire")
    router = start_router(services, tiny, address, *mount(ca.issue()).flags)
    warned(router, CONNECT, "its certificate has expired: renew it")
    warned(shard, ACCEPT, "certificate has expired", "renew --cluster-cert")
    mounted.update(ca.issue())
    assert len(router.ready().complete("Hi", 2).ids) == 2


def test_bad_files_change_nothing(services, tiny, ca, mount):
    old, new = ca.issue(), ca.issue()
    mounted, context = mount(old), mount(old).context()
    process, address = start(services, "tokenizer", tiny, *mounted.flags)
    for files, words in [
        (new | {"tls.crt": new["tls.crt"][:300]}, "--cluster-cert holds a PEM certificate that is cut short"),
        (new | {"tls.key": old["tls.key"]}, "--cluster-key is not a usable key"),
        (new | {"ca.crt": Authority(ca.folder).root}, "--cluster-cert is not signed by a CA in --cluster-ca"),
    ]:
        mounted.update(files)
        warned(process, "keeping the last good", words)
        assert shown_certificate(address, context) == old["tls.crt"]
    # Outside Kubernetes, files are written in place.
    mounted.ca.write_text(ca.root)
    process.event(f"reloaded {FILES}")
    assert shown_certificate(address, context) == new["tls.crt"]


def test_the_ca_is_replaced_under_an_open_stream(services, unhurried, ca, mount):
    old, new = ca.issue(), Authority(ca.folder).issue()
    mounted, both = mount(old), {"ca.crt": old["ca.crt"] + new["ca.crt"]}
    (port,) = free_ports(1)
    address, flags = f"127.0.0.1:{port}", ("--device", "cpu", "--threads", 1, *mounted.flags)
    shard = services.start("shard", unhurried, "--listen", address, *flags)
    router = start_router(services, unhurried, address, *mounted.flags)
    client = router.ready()
    with client.stream("Hi", ENDLESS).wait_for_tokens(1) as stream:
        for step, files in enumerate((old | both, new | both, new)):
            mounted.update(files)
            for process in (shard, router):
                process.event(f"reloaded {FILES}", step)
            assert shown_certificate(address, mount(new | both).context()) == files["tls.crt"]
        stream.wait_for_tokens(stream.count + 3)
    assert client.replica()["restarts"] == 0
    with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
        shown_certificate(address, mount(old | both).context())

    # A shard that has only ever known the new CA accepts the router, which started with the old one.
    shard.kill()
    assert "close_notify" not in router.event("lost the shards")["cause"]
    services.start("shard", unhurried, "--listen", address, *flags)
    router.event("the shards are back")


def test_stalled_handshakes_hold_up_nobody_and_are_bounded(services, tiny, ca, mount):
    files = ca.issue()
    _, address = start(services, "tokenizer", tiny, *mount(files).flags)
    stalled = [services.enter_context(connect(address)) for _ in range(300)]
    for each in stalled[1::2]:
        each.sendall(b"\x16\x03\x01")
    assert check_health(address, files) == b"\x08\x01"
    assert stalled[0].recv(1) == b"", "the oldest made room"
    stalled[-1].setblocking(False)
    with pytest.raises(BlockingIOError):
        stalled[-1].recv(1)


def test_files_that_cannot_work_stop_the_start(services, tiny, ca, mount):
    good = ca.issue()
    flags = mount(good).flags
    authority = {"tls.crt": ca.root, "tls.key": (ca.folder / "ca.key").read_text(), "ca.crt": ca.root}
    for given, words in [
        (flags[:4], "--cluster-ca"),
        (flags[4:], "--cluster-cert"),
        ((*flags[:5], ca.folder / "absent"), "cannot read --cluster-ca"),
        ((*flags, "--cluster-peer-name", "a b"), "is not a DNS name"),
        ((*flags, "--cluster-peer-name", "other.test"), "--cluster-cert lacks the name"),
        ((*flags, "--listen", "0.0.0.0:0"), "set --cluster-token"),
        (mount(good | {"ca.crt": ""}).flags, "--cluster-ca holds no PEM certificate"),
        (mount(good | {"tls.key": good["tls.crt"]}).flags, "--cluster-key holds no unencrypted PEM private key"),
        (mount(ca.issue(valid=(-2 * DAY, -DAY))).flags, "--cluster-cert has expired"),
        (mount(ca.issue(usages="serverAuth")).flags, "serverAuth and clientAuth"),
        (mount(ca.issue(usages="clientAuth")).flags, "serverAuth and clientAuth"),
        (mount(authority).flags, "not itself a CA"),
    ]:
        assert words in services.start("tokenizer", tiny, *given).refusal()
    early, _ = start(services, "tokenizer", tiny, *mount(ca.issue(valid=(DAY, 2 * DAY))).flags)
    warned(early, "--cluster-cert is not valid yet")
