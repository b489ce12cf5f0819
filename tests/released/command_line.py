"""Commands, flags and variables, as facts of one line each.

Help leaves out hidden flags and aliases, so each name is tried on the binary, and its error says what the name is.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from support.process import run

# A launcher gives these to its own children, which are the same binary.
PRIVATE_FLAGS = {"--child", "--cores", "--log-replica", "--pool-is-derived", "--supervised"}
# The build reads these, or the binary sets them for its children.
PRIVATE_VARIABLES = re.compile("CARGO_|OUT_DIR|BUILT_FROM|NCCL_|RUST_")


def rust_sources(checkout: Path) -> str:
    """The source of the binary, without its tests."""
    paths = [path for depth in ("*", "*/*") for path in checkout.glob(f"{depth}/src/**/*.rs")]
    product = [path for path in paths if "tests" not in path.relative_to(checkout).with_suffix("").parts]
    return "\n".join(re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", path.read_text())[0] for path in product)


def hidden_names(sources: str) -> set[str]:
    """Everything in the source that could name a flag which help leaves out. Most of it does not."""
    aliases = " ".join(re.findall(r'alias(?:es)? = (\[.*?\]|".*?")', sources))
    fields = re.findall(r"hide = true.*\n +(?:pub )?(\w+):", sources)
    of_other_servers = re.findall(r'\("([a-z-]+)", (?:Switch|Value|Variable),', sources)
    long = [*re.findall(r"[a-z][\w-]+", aliases), *fields, *of_other_servers]
    return {f"--{name.replace('_', '-')}" for name in long} | set(re.findall(r'\("(-[a-z]+)", "--', sources))


def flags_in(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][a-z\d-]*", text)) - {"-h", "--help", "-V", "--version"}


def help_pages(*command: str) -> Iterator[tuple[str, str]]:
    """The help of every command under this one that has no commands of its own."""
    page = run(*command, "--help").stdout
    listed = re.findall(r"^  (\S+)", page.partition("Commands:\n")[2].partition("\n\n")[0], re.M)
    if not listed:
        yield " ".join(command), page
    for name in listed:
        yield from help_pages(*command, name) if name != "help" else ()


def try_flag(command: str, flag: str) -> tuple[str, list[str]] | None:
    """The flag's main name and what it takes, or `None` if the command lacks it. --help keeps it from running."""
    bare = run(*command.split(), flag, "--help")
    if needs := re.search(r"a value is required for '(--[\w-]+)", bare.stderr):
        choices = re.findall(r"[\w-]+", "".join(re.findall(r"\[possible values: (.*?)\]", bare.stderr)))
        return needs[1], ["takes a value", *(f"takes the value {choice}" for choice in choices)]
    if bare.returncode != 0:
        return None
    error = run(*command.split(), f"{flag}=x", "--help").stderr
    if switch := re.search(r"unexpected value 'x' for '(--[\w-]+)", error):
        return switch[1], ["works without a value"]
    main = re.search(r"for '(--[\w-]+)", error)
    return main[1] if main else flag, ["works without a value", "takes a value"]


def command_facts(command: str, flags: Iterable[str]) -> Iterator[str]:
    page = run(*command.split(), "--help")
    if page.returncode != 0:
        return
    yield f"{command}: is a command"
    usage = re.search(r"^Usage: .*", page.stdout, re.M)
    if usage and re.search(r" (\[(?!OPTIONS)\w+\]|<\w+>)", re.sub(r"--\S+ <\w+>", "", usage[0])):
        yield f"{command}: takes an argument"
    spellings = defaultdict(list)
    for flag in sorted(flags):
        if found := try_flag(command, flag):
            spellings[found[0]].append(flag)
            yield from (f"{command}: {flag} {fact}" for fact in found[1])
    for names in spellings.values():
        yield from (f"{command}: {first} is the same as {second}" for first, second in itertools.combinations(names, 2))


def all_commands(sources: str) -> set[str]:
    """For a new record."""
    others = flags_in(run("flags").stdout) | hidden_names(sources)
    pages = help_pages()
    return {fact for name, page in pages for fact in command_facts(name, (flags_in(page) | others) - PRIVATE_FLAGS)}


def commands(recorded: set[str]) -> set[str]:
    """What holds today of the commands and flags that a record names."""
    flags: dict[str, set[str]] = defaultdict(set)
    for command, _, fact in (line.partition(": ") for line in recorded):
        flags[command] |= flags_in(fact)
    return {fact for command in flags for fact in command_facts(command, flags[command])}


def is_answered(variable: str, model: Path) -> bool:
    """Whether it is one of TGI's that set nothing here. Their names are made at run time, so the source lacks them."""
    result = run("plan", model, env={variable: "1"})
    return bool(re.search(rf"\b{variable} (is not needed|cannot be honoured)", result.stderr))


def variables(sources: str, reference: str, model: Path, candidates: Iterable[str]) -> set[str]:
    """`reference` is what `shardfleet flags` prints. `candidates` that the source lacks are tried on the binary."""
    rows = re.findall(r"^\| (`-.*?) \| `(\w+)` \|", reference, re.M)
    facts = {f"{variable} sets {flag}" for names, variable in rows for flag in flags_in(names)}
    literals = re.findall(r'"([A-Z][A-Z\d]*_[A-Z\d_]+)"|(?:env = |var\(|var_os\()"(\w+)"', sources)
    read = {name for pair in literals for name in pair if name and not PRIVATE_VARIABLES.match(name)}
    read |= {name for name in set(candidates) - read if is_answered(name, model)}
    return facts | {f"{name} is read" for name in read}
