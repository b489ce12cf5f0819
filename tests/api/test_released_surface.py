"""Nothing that a release offered is removed or changes type. docs/stability.md has the promise."""

import json
import shutil

import pytest

from released import command_line, metrics, proto_crate, recorded_facts, releases, schemas
from support import ROOT, process
from support.process import BINARY, run
from support.telemetry import Scrape

HELM_SCHEMA = ROOT / "deploy" / "helm" / "shardfleet" / "values.schema.json"


def released(part):
    return set().union(*(recorded_facts(release, part) for release in releases()))


def check(part, today):
    lost = sorted(released(part) - today)
    assert not lost, "\n".join([f"these released {part} are gone or have changed:", *lost])


@pytest.fixture(scope="module")
def client(module_services, tiny):
    return module_services.serve(tiny).ready()


def test_commands():
    check("commands", command_line.commands(released("commands")))


def test_variables(tiny):
    names = {fact.split()[0] for fact in released("variables")}
    check("variables", command_line.variables(command_line.rust_sources(ROOT), run("flags").stdout, tiny, names))


def test_routes(client):
    check("routes", schemas.served_routes(client))


def test_protobufs():
    check("protobufs", proto_crate.protobufs(ROOT / "proto"))


def test_the_public_items_of_the_proto_crate():
    check("proto-crate", proto_crate.rust_items(ROOT / "proto"))


def test_metrics(tiny):
    check("metrics", metrics.served_metrics(tiny))


def test_helm_values():
    check("helm-values", schemas.helm_values(json.loads(HELM_SCHEMA.read_text())))


# The rest plant changes in what those tests read. Each gives the released fact that is lost, or `None` for an addition.


def check_planted(part, before, after, lost):
    assert before != after, "the change shows in no fact: plant it anew"
    found = (released(part) & before) - after
    assert lost in found if lost else not found, found


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("plan", "absent", "plan: is a command"),
        ("--threads", "--absent", "plan: --threads takes a value"),
        ("--threads", "--no-overlap", "plan: --threads takes a value"),
        ("--no-overlap", "--threads", "plan: --no-overlap works without a value"),
        ("--quantization", "--dtype", "plan: --quantization is the same as --quantize"),
        ("--added", "--threads", None),
    ],
)
def test_a_planted_change_to_the_command_line(tmp_path, monkeypatch, old, new, lost):
    """A script stands in for a binary to which one word means something else."""
    flags = ("--threads", "--no-overlap", "--quantization", "--quantize", "--added")
    before, script = set(command_line.command_facts("plan", flags)), tmp_path / "shardfleet"
    script.write_text(f'#!/bin/bash\nexec "{BINARY}" "${{@/#{old}/{new}}}"\n')
    script.chmod(0o755)
    monkeypatch.setattr(process, "BINARY", str(script))
    check_planted("commands", before, set(command_line.command_facts("plan", flags)), lost)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ('"HF_ENDPOINT"', '"HUB_ENDPOINT"', "HF_ENDPOINT is read"),
        ("`MAX_BEST_OF`", "`BEST_OF`", "MAX_BEST_OF sets --max-best-of"),
        ('"HF_ENDPOINT"', '"HF_ENDPOINT", "HUB_ENDPOINT"', None),
    ],
)
def test_a_planted_change_to_a_variable(tiny, old, new, lost):
    texts = command_line.rust_sources(ROOT), run("flags").stdout
    after = command_line.variables(*(text.replace(old, new) for text in texts), tiny, ["HF_ENDPOINT"])
    check_planted("variables", command_line.variables(*texts, tiny, []), after, lost)


def edit_fields(node, name, change):
    """Calls `change` on each object of a schema that has a field of this name."""
    if isinstance(node, dict) and name in node.get("properties", {}):
        change(node)
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        edit_fields(child, name, change)


def remove(name):
    return lambda schema: edit_fields(schema, name, lambda parent: parent["properties"].pop(name))


def retype(name, kind):
    return lambda schema: edit_fields(schema, name, lambda parent: parent["properties"][name].update(type=kind))


def require(name):
    return lambda schema: edit_fields(schema, name, lambda parent: parent.setdefault("required", []).append(name))


def add_beside(name):
    return lambda schema: edit_fields(schema, name, lambda parent: parent["properties"].update(new={"type": "string"}))


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda document: document["paths"].pop("/generate"), "POST /generate is a route"),
        (remove("top_p"), "POST /v1/chat/completions request $.top_p takes number"),
        (retype("top_p", "string"), "POST /generate request $.parameters.top_p takes number"),
        (require("top_p"), "POST /v1/completions request $.top_p may be left out"),
        (remove("owned_by"), "GET /v1/models 200 $.data[].owned_by is string, always given"),
        (retype("owned_by", ["string", "null"]), "GET /v1/models 200 $.data[].owned_by is string, always given"),
        (retype("top_p", ["number", "null", "string"]), None),
        (add_beside("owned_by"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_change_to_a_route(client, change, lost):
    document = client.get("/openapi.json").json()
    before = schemas.routes(document)
    change(document)
    check_planted("routes", before, schemas.routes(document), lost)


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (remove("hfToken"), "$.secrets.hfToken takes string"),
        (retype("persistent", "string"), "$.models[].cache.persistent takes boolean"),
        (require("hfToken"), "$.secrets.hfToken may be left out"),
        (add_beside("hfToken"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_change_to_a_helm_value(change, lost):
    schema = json.loads(HELM_SCHEMA.read_text())
    before = schemas.helm_values(schema)
    change(schema)
    check_planted("helm-values", before, schemas.helm_values(schema), lost)


def check_planted_in_crate(part, read, folder, old, new, lost):
    crate = shutil.copytree(ROOT / "proto", folder / "proto")
    for path in [*crate.rglob("*.proto"), *crate.rglob("*.rs")]:
        path.write_text(path.read_text().replace(old, new))
    check_planted(part, read(ROOT / "proto"), read(crate), lost)


RENDERED = "shardfleet.tokenizer.v1.EncodeResponse.rendered = 2: string"


@pytest.mark.parametrize(
    ("new", "lost"),
    [
        ("", RENDERED),
        ("string rendered = 9;", RENDERED),
        ("bytes rendered = 2;", RENDERED),
        ("optional string rendered = 2;", RENDERED),
        ("string rendered = 2; bool added = 99;", None),
    ],
)
def test_a_planted_change_to_a_protobuf(tmp_path, new, lost):
    check_planted_in_crate("protobufs", proto_crate.protobufs, tmp_path, "string rendered = 2;", new, lost)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("pub fn address", "pub(crate) fn address", "::Listener: pub fn address(&self) -> &Address"),
        ("MAX_MESSAGE_BYTES: usize", "MAX_MESSAGE_BYTES: u64", ": pub const MAX_MESSAGE_BYTES: usize"),
        ("    Tcp(String),", "    Tcp(SocketAddr),", "::Address: Tcp(String)"),
        ("impl FromStr for Address", "impl Parse for Address", ": impl FromStr for Address"),
        ("impl Address {\n", "impl Address {\n    pub fn added() {}\n\n", None),
    ],
)
def test_a_planted_change_to_a_public_item(tmp_path, old, new, lost):
    lost = lost and f"shardfleet_proto::transport{lost}"
    check_planted_in_crate("proto-crate", proto_crate.rust_items, tmp_path, old, new, lost)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("shardfleet_queue_depth", "shardfleet_queued", "shardfleet_queue_depth is a gauge"),
        ("shardfleet_queue_depth gauge", "shardfleet_queue_depth counter", "shardfleet_queue_depth is a gauge"),
        (",replica=", ",group=", "shardfleet_queue_depth has the label replica"),
        (",replica=", ',added="",replica=', None),
    ],
)
def test_a_planted_change_to_a_metric(client, old, new, lost):
    text = Scrape(client).text
    check_planted("metrics", metrics.scraped(text), metrics.scraped(text.replace(old, new)), lost)
