"""Published chat templates, `--chat-template`, and GLM-4's tiktoken vocabulary."""

import base64
import json
import random

import pytest
import tiktoken
from transformers import PreTrainedTokenizerFast

from reference import families
from reference.models import edit_json, linked_copy
from reference.templates import CONVERSATIONS, TOOLS
from support import ROOT
from support.chat import TEMPLATE_FOLDER
from support.hub import MODEL_ID, Hub
from support.process import Services
from support.reflection import TOKENIZER, ReflectionClient

PUBLISHED = sorted(TEMPLATE_FOLDER.glob("*.jinja"))

ARGUMENTS = {"z": 1.5, "a": "it's <é>\n", "list": [1, None, True, {"k": "v"}], "on": False}
CALL = {"id": "call12345", "type": "function", "function": {"name": "compare", "arguments": ARGUMENTS}}
ALTERNATING = CONVERSATIONS[1][:3] + CONVERSATIONS[1][4:]
WITH_CALL = [
    {"role": "user", "content": "Compare them."},
    {"role": "assistant", "content": "", "reasoning_content": "A tool will know.", "tool_calls": [CALL]},
    {"role": "tool", "name": "compare", "tool_call_id": CALL["id"], "content": '{"larger": "z"}'},
]
IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two."}]}]
CASES = [
    *(
        (messages, tools, True)
        for messages in (CONVERSATIONS[0], ALTERNATING, WITH_CALL, IN_PARTS)
        for tools in (None, TOOLS)
    ),
    (ALTERNATING[1:], None, True),
    ([WITH_CALL[0], {"role": "assistant", "content": None, "thinking": "Hm.", "tool_calls": [CALL]}], TOOLS, False),
    ([*WITH_CALL, {"role": "assistant", "content": "z is larger."}], TOOLS, False),
]
# These would drop a content that is a string, so the server gives them one as a part.
ONLY_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}


def in_parts(messages):
    return [
        it | {"content": [{"type": "text", "text": it["content"]}]} if isinstance(it["content"], str) else it
        for it in messages
    ]


def tokenizer_client(services, model, *flags, env=None):
    process = services.start("tokenizer", "--model-id", model, "--listen", "127.0.0.1:0", *flags, env=env)
    return services.enter_context(ReflectionClient(process.event("listening")["address"], TOKENIZER))


@pytest.fixture(scope="module")
def by_transformers(tiny):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny)

    def render(template, messages, tools, open_turn):
        """The text, or `None` where the template refuses or fails on the conversation."""
        options = {"tools": tools, "chat_template": template, "add_generation_prompt": open_turn}
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            return None

    return render


def test_trl_ships_the_templates():
    assert len(PUBLISHED) > 100


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_published_templates_render_as_in_transformers(services, tiny, by_transformers, path):
    client, compared = tokenizer_client(services, tiny, "--chat-template", path), 0
    for messages, tools, open_turn in CASES:
        chat = {"messages_json": json.dumps(messages), "tools_json": json.dumps(tools) if tools else ""}
        # Some templates print the time, which may move on between two renderings.
        given = in_parts(messages) if path.stem.removesuffix("_training") in ONLY_PARTS else messages
        before = by_transformers(path.read_text(), given, tools, open_turn)
        if before is not None:
            ours = client.call("Encode", chat={**chat, "add_generation_prompt": open_turn})["rendered"]
            assert ours == (before if ours == before else by_transformers(path.read_text(), given, tools, open_turn))
            compared += 1
    assert compared >= 2


def prompt_tokens(client):
    return client.chat("abc", max_tokens=1).json()["usage"]["prompt_tokens"]


def test_the_flag_replaces_even_a_broken_template(services, tiny, tmp_path):
    model, template = linked_copy(tiny, tmp_path / "model"), "{{ messages[0].content }}{{ eos_token }}"
    edit_json(model / "tokenizer_config.json", chat_template="{% broken %}")
    (tmp_path / "my template.jinja").write_text(f"\ufeff{template}\r\n")
    for given in (tmp_path / "my template.jinja", template):
        client = services.serve(model, "--chat-template", given).ready()
        assert prompt_tokens(client) == 4
        assert client.complete("a", 3, guided_regex="xyz").text == "xyz"


@pytest.mark.parametrize(
    ("content", "named"),
    [(None, "no such file"), ("{% if %}", "broken"), ("hello", "Jinja"), ('{"chat_template": "{{ 1 }}"}', "JSON")],
)
def test_a_template_that_cannot_be_used_stops_the_start(services, tiny, tmp_path, content, named):
    if content:
        (tmp_path / "given.jinja").write_text(content)
    log = services.serve(tiny, "--chat-template", tmp_path / "given.jinja").refusal()
    assert "given.jinja" in log
    assert named in log


GLM_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GLM_SPECIAL = [
    "<|endoftext|>",
    "[MASK]",
    "[gMASK]",
    "[sMASK]",
    "<sop>",
    "<eop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
]
PROSE = (ROOT / "tests" / "reference" / "prose.txt").read_text()
SCRAPS = [
    "猫",
    "🦀",
    "한국어",
    "你好。世界",
    "I'LL",
    "'s",
    "12345",
    "  ",
    "\r\n",
    "\n\n ",
    "\t",
    "é",
    "\u00a0",
    "<|user|>",
    "\0",
]


def write_tiktoken(folder, ranks):
    """Puts the vocabulary in `folder` as glm-4-9b-chat has it, and gives tiktoken's encoder for it."""
    special = {token: index for index, token in enumerate(GLM_SPECIAL, len(ranks))}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tokenizer.model").write_text("".join(lines))
    (folder / "tokenizer.json").unlink(missing_ok=True)
    config = {
        "tokenizer_class": "ChatGLM4Tokenizer",
        "added_tokens_decoder": {index: {"content": token, "special": True} for token, index in special.items()},
        "eos_token": "<|endoftext|>",
        "chat_template": "[gMASK]<sop>{% for m in messages %}<|{{m.role}}|>\n{{m.content}}{% endfor %}<|assistant|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tiktoken.Encoding("glm", pat_str=GLM_WORDS, mergeable_ranks=ranks, special_tokens=special)


def byte_ranks():
    return {bytes([byte]): byte for byte in range(256)}


def trained_ranks(smol):
    """SmolLM2's 49,000 tokens, in the order of their ids."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}
    vocab = json.loads((smol / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocab, key=vocab.get)]
    return {token: rank for rank, token in enumerate(dict.fromkeys([*byte_ranks(), *tokens]))}


def shuffled_ranks(_):
    """Tokens in no order that training could give, so that many can be merged in several ways, or in none."""
    draw = random.Random(1)
    tokens = ["".join(draw.choices("abc", k=draw.randint(2, 6))).encode() for _ in range(400)]
    return {token: rank for rank, token in enumerate(dict.fromkeys([*byte_ranks(), *tokens]))}


@pytest.mark.parametrize("ranks", [trained_ranks, shuffled_ranks])
def test_a_tiktoken_vocabulary_encodes_as_tiktoken_does(services, smol, tmp_path, ranks):
    theirs, draw = write_tiktoken(tmp_path, ranks(smol)), random.Random(2)
    client = tokenizer_client(services, tmp_path)
    texts = [PROSE, *("".join(draw.choices([*SCRAPS, *PROSE.split(" ")[:20], " "], k=40)) for _ in range(60))]
    texts += ["".join(draw.choices("aaabbbccc ", k=300)) for _ in range(60)]
    for text in texts:
        ids = theirs.encode(text, allowed_special="all")
        assert client.call("Encode", text={"text": text})["ids"] == ids
        assert client.call("Decode", ids=ids)["text"] == text
    for text in ("Hi", "[gMASK]<sop>Hi"):
        ids = client.call("Encode", text={"text": text, "add_special_tokens": True})["ids"]
        assert ids == theirs.encode("[gMASK]<sop>Hi", allowed_special="all")


def test_glm_4_as_first_published_is_fetched_and_served(tmp_path):
    model = families.write_chatglm(tmp_path / "model")
    theirs = write_tiktoken(model, byte_ranks())
    with Hub(model) as hub, Services() as services:
        for offline in (None, "1"):
            env = hub.environment(tmp_path / "cache") | {"HF_HUB_OFFLINE": offline}
            client = services.serve(MODEL_ID, env=env).ready()
            assert prompt_tokens(client) == len(
                theirs.encode("[gMASK]<sop><|user|>\nabc<|assistant|>", allowed_special="all")
            )
            assert client.complete("a", 3, guided_regex="xyz").text == "xyz"


def test_a_damaged_tiktoken_file_is_named(services, tmp_path):
    write_tiktoken(families.write_chatglm(tmp_path), byte_ranks())
    lines = (tmp_path / "tokenizer.model").read_text().splitlines()
    for damaged, fault in [(lines[:100], "truncated"), ([*lines, "?? 1"], "line 257"), ([*lines, "YWI= 7"], "rank 7")]:
        (tmp_path / "tokenizer.model").write_text("\r\n".join(damaged))
        log = services.serve(tmp_path).refusal()
        assert "tokenizer.model" in log
        assert fault in log
