"""Checks that the modules of each Rust crate import one another in one direction only.

It reads the sources and builds nothing. To run it alone, with no dependencies:

    python3 tests/support/layers.py [CRATE_FOLDER...]

A module may use what its ancestors define. `#[cfg(test)]` modules may use anything.
"""

import graphlib
import itertools
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

# From top to bottom: each layer may use only those after it. Every folder in these crates' `src` must be listed.
LAYERS = {
    "router": "server api console guard tasks admission cluster catalog chat structured_output replica engine sequence "
    "responses context memory telemetry validate error",
    "shard-server": "service runners speculation footprint models loader",
    "launcher": "commands hosting supervisor machine telemetry flags signals",
}
MAX_LOOSE_FILES = 8
# For a crate: a path in another crate, and the only module that may name it.
CONFINED = {"shard-server": ("shardfleet_proto::shard", "service")}

Segments = tuple[str, ...]

TOKEN = re.compile(
    r"""(?P<skip> //[^\n]* | /\*.*?\*/ | [bc]?r(?P<fence>\#*)".*?"(?P=fence) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'])')
        | \w+ | :: | \S""",
    re.VERBOSE | re.DOTALL,
)
DEFINES = {"const", "enum", "fn", "static", "struct", "trait", "type"}


@dataclass
class Module:
    children: set[str] = field(default_factory=set)
    defined: set[str] = field(default_factory=set)
    imports: dict[str, Segments] = field(default_factory=dict)
    globs: list[Segments] = field(default_factory=list)
    # Each path that it names, with the file and line of the first mention.
    mentions: dict[Segments, str] = field(default_factory=dict)


class Tokens:
    """A file without its comments and literals. Unlike a parser, this also sees the paths inside macros."""

    def __init__(self, file: Path) -> None:
        self.file, self.text, self.at = file, file.read_text(), 0
        self.matches = [match for match in TOKEN.finditer(self.text) if not match["skip"]]

    def peek(self, offset: int = 0) -> str:
        return self.matches[self.at + offset][0] if 0 <= self.at + offset < len(self.matches) else ""

    def take(self) -> str:
        self.at += 1
        return self.peek(-1)

    def line(self) -> int:
        return self.text.count("\n", 0, self.matches[self.at - 1].start()) + 1

    def path(self) -> Segments:
        """The path that starts with the token just taken."""
        segments = [self.peek(-1)]
        while self.peek() == "::" and self.peek(1).isidentifier():
            self.take()
            segments.append(self.take())
        return tuple(segments)

    def use_tree(self, prefix: Segments = ()) -> Iterator[tuple[Segments, str]]:
        """Each path of a `use`, with the name that it binds, or `*`."""
        token = self.take()
        if token == "::":
            yield from self.use_tree(prefix)
        elif token == "*":
            yield prefix, "*"
        elif token == "{":
            while self.peek() != "}":
                yield from self.use_tree(prefix)
                self.at += self.peek() == ","
            self.take()
        elif self.peek() == "::":
            yield from self.use_tree((*prefix, token))
        else:
            path = prefix if token == "self" else (*prefix, token)
            name = path[-1]
            if self.peek() == "as":
                self.take()
                name = self.take()
            yield path, name


class Crate:
    def __init__(self, folder: Path) -> None:
        self.src = folder / "src"
        self.modules: dict[Segments, Module] = {}
        root = self.src / "lib.rs"
        self._read((), Tokens(root if root.exists() else self.src / "main.rs"))

    def _read(self, name: Segments, tokens: Tokens) -> None:
        """Reads a module, up to the end of its file or its closing brace."""
        module = self.modules[name] = Module()
        depth, for_tests = 0, False

        def mention(path: Segments) -> None:
            if path not in module.mentions:
                module.mentions[path] = f"{tokens.file.relative_to(self.src)}:{tokens.line()}"

        while depth >= 0 and (token := tokens.take()):
            if token in "{};":
                depth += (token == "{") - (token == "}")
                for_tests = False
            elif token == "cfg" and [tokens.peek(at) for at in range(3)] == ["(", "test", ")"]:
                for_tests = True
            elif token == "mod":
                child = (*name, tokens.take())
                self._read_child(child, tokens, for_tests)
                module.children |= set() if for_tests else {child[-1]}
                for_tests = False
            elif token == "use" and tokens.peek() != "<":
                for path, binding in list(tokens.use_tree()):
                    mention(path)
                    if binding == "*":
                        module.globs.append(path)
                    else:
                        module.imports[binding] = path
            elif token in DEFINES and depth == 0:
                module.defined.add(tokens.peek())
            elif token.isidentifier() and tokens.peek(-2) not in ("::", "."):
                path = tokens.path()
                # A lone word in lower case is more likely a variable than the module of that name.
                if len(path) > 1 or token[0].isupper():
                    mention(path)

    def _read_child(self, name: Segments, tokens: Tokens, for_tests: bool) -> None:
        is_inline = tokens.take() == "{"
        if is_inline and for_tests:
            depth = 1
            while depth and (token := tokens.take()):
                depth += (token == "{") - (token == "}")
        elif is_inline:
            self._read(name, tokens)
        elif not for_tests:
            file = self.src.joinpath(*name).with_suffix(".rs")
            self._read(name, Tokens(file if file.exists() else self.src.joinpath(*name, "mod.rs")))

    def resolve(self, start: Segments, path: Segments, seen: frozenset[object] = frozenset()) -> list[Segments]:
        """The modules that `path` leads through from `start`, following re-exports.

        A path that leaves the crate ends with `("::", *that path)`.
        """
        if (start, path) in seen or len(seen) > 32:
            return []
        seen, at = seen | {(start, path)}, start
        passed: list[Segments] = []
        for index, segment in enumerate(path):
            module, rest = self.modules[at], path[index + 1 :]
            if segment in ("crate", "super", "self"):
                at = {"crate": (), "super": at[:-1], "self": at}[segment]
            elif segment in module.children:
                at = (*at, segment)
            elif segment in module.imports and (at == start or segment not in module.defined):
                return passed + self.resolve(at, module.imports[segment] + rest, seen)
            elif segment in module.defined:
                break
            else:
                for glob in module.globs:
                    source = self.resolve(at, glob, seen) if glob[0] != segment else []
                    if source and source[-1] in self.modules and self._offers(source[-1], segment):
                        return passed + self.resolve(source[-1], ("self", segment, *rest), seen)
                return passed or [("::", *path)]
            passed.append(at)
        return passed

    def _offers(self, name: Segments, item: str) -> bool:
        module = self.modules[name]
        return item in module.children or item in module.defined or item in module.imports

    def dependencies(self) -> Iterator[tuple[Segments, Segments, str]]:
        """Each module, a module or outside path that it uses, and where."""
        for name, module in self.modules.items():
            for path, place in module.mentions.items():
                for target in self.resolve(name, path):
                    yield name, target, f"{place} names {'::'.join(path)}"

    def sibling_imports(self) -> dict[Segments, dict[Segments, str]]:
        """For each module, the siblings that it or its descendants use, each with one example."""
        graph: dict[Segments, dict[Segments, str]] = defaultdict(dict)
        for user, used, example in self.dependencies():
            fork = next((at + 1 for at, (a, b) in enumerate(zip(user, used, strict=False)) if a != b), None)
            if fork and used in self.modules:
                graph[user[:fork]].setdefault(used[:fork], example)
        return graph


def cycles(crate: Crate) -> Iterator[str]:
    graph = crate.sibling_imports()
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
        examples = [graph[user].pop(used) for user, used in itertools.pairwise(cycle)]
        yield "\n    ".join(["a cycle: " + " -> ".join("::".join(name) for name in cycle), *examples])


def layer_violations(crate: Crate, layers: list[str]) -> Iterator[str]:
    modules = crate.modules[()].children
    yield from (f"the layer {name} does not exist" for name in layers if name not in modules)
    folders = sorted(name for name in modules if (crate.src / name).is_dir())
    yield from (f"the folder {name} has no place in LAYERS" for name in folders if name not in layers)
    graph = crate.sibling_imports()
    for upper, lower in itertools.combinations(layers, 2):
        if example := graph[(lower,)].get((upper,)):
            yield f"{lower} uses {upper}, which is above it: {example}"
    loose = sorted(path.name for path in crate.src.iterdir() if path.is_file())
    if len(loose) > MAX_LOOSE_FILES:
        yield f"more than {MAX_LOOSE_FILES} files lie loose in src: {', '.join(loose)}"


def leaks(crate: Crate, confined: str, owner: str) -> Iterator[str]:
    prefix = ("::", *confined.split("::"))
    found: dict[Segments, str] = {}
    for user, used, example in crate.dependencies():
        if used[: len(prefix)] == prefix and user[:1] != (owner,):
            found.setdefault(user, example)
    yield from (f"{confined} is used outside {owner}: {example}" for example in found.values())


def members() -> list[str]:
    return list(tomllib.loads((REPOSITORY / "Cargo.toml").read_text())["workspace"]["members"])


def violations(member: str) -> list[str]:
    crate = Crate(REPOSITORY / member)
    found = list(cycles(crate))
    if member in LAYERS:
        found += layer_violations(crate, LAYERS[member].split())
    if member in CONFINED:
        found += leaks(crate, *CONFINED[member])
    return found


if __name__ == "__main__":
    report = [f"{member}: {violation}" for member in sys.argv[1:] or members() for violation in violations(member)]
    sys.exit("\n".join(report) or None)
