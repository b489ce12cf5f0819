"""The protobufs and the hand-written public items of shardfleet-proto, as facts of one line each."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet


def type_facts(scope: str, messages: Any, enums: Any) -> Iterator[str]:
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name.lstrip(".") or FieldDescriptorProto.Type.Name(field.type)[len("TYPE_") :].lower()
            if field.label == FieldDescriptorProto.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"
        yield from type_facts(name, message.nested_type, message.enum_type)


def protobufs(crate: Path) -> set[str]:
    with tempfile.NamedTemporaryFile() as output:
        files = [path.relative_to(crate) for path in crate.glob("shardfleet/**/*.proto")]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={output.name}"]
        subprocess.run([*protoc, *files], cwd=crate, check=True)
        compiled = FileDescriptorSet.FromString(Path(output.name).read_bytes())
    facts: set[str] = set()
    for file in compiled.file:
        facts.update(type_facts(file.package, file.message_type, file.enum_type))
        for service in file.service:
            for method in service.method:
                takes = "stream " * method.client_streaming + method.input_type.lstrip(".")
                gives = "stream " * method.server_streaming + method.output_type.lstrip(".")
                facts.add(f"rpc {file.package}.{service.name}.{method.name}({takes}) returns ({gives})")
    return facts


def signature(text: str) -> str:
    """On one line, and without the names of a function's parameters, which no caller sees."""
    line = re.sub(r"\s+", " ", text).replace("( ", "(").replace(", )", ")").strip(" ,")
    return re.sub(r"(?:(?<=\()|(?<=, ))(?:(?:mut )?\w+|\([\w, ]+\)): ", "", line) if " fn " in line else line


def public_items(scope: str, source: str) -> Iterator[str]:
    """This reads rustfmt's layout: an item starts at the margin, and its members lie four spaces in."""
    item = r"^((?:#\[.*\n)*)((?:pub |impl\b)[^{;]*)(?:;|\{\}|\{\n((?s:.*?))^\})"
    private = set(re.findall(r"^(?:pub\(\w+\) )?(?:struct|enum) (\w+)", source, re.M))
    for attributes, head, body in re.findall(item, source, re.M):
        head, members = signature(head), re.sub(r"^    ", "", body, flags=re.M)
        if head.startswith("impl"):
            owner = re.sub("<.*>", "", head).split()[-1]
            if " for " not in head:
                yield from public_items(f"{scope}::{owner}", members)
            elif owner not in private:
                yield f"{scope}: {head}"
            continue
        kind, name = re.findall(r"(\w+) (\w+)", head.removeprefix("pub "))[0]
        if kind == "const":
            head = head.partition(" = ")[0]
        elif kind == "struct":
            head = re.sub(r"\((?!pub ).*\)", "", head)
        yield f"{scope}: {head}"
        for traits in re.findall(r"derive\((.*)\)", attributes):
            yield from (f"{scope}: impl {trait} for {name}" for trait in traits.split(", "))
        if kind == "mod":
            yield from public_items(f"{scope}::{name}", members)
        elif kind in ("enum", "struct"):
            start = "[A-Z]" if kind == "enum" else "pub "
            yield from (f"{scope}::{name}: {signature(each)}" for each in re.findall(f"^{start}.*", members, re.M))


def rust_items(crate: Path) -> set[str]:
    facts: set[str] = set()
    for path in crate.glob("src/**/*.rs"):
        names = [name for name in path.relative_to(crate / "src").with_suffix("").parts if name not in ("lib", "mod")]
        source = re.sub(r"^ *//.*\n", "", path.read_text(), flags=re.M)
        facts.update(public_items("::".join(["shardfleet_proto", *names]), source))
    return facts
