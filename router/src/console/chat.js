// The chat panel: one conversation, streamed from /v1/chat/completions. The screen and each request are both made from
// `exchanges`, so they cannot differ.

import { byId, format, setText } from "./dom.js";
import { curlFor, modelChooser, numberIn, runOnSubmit } from "./panel.js";
import { attach, attachedPictures, takePictures } from "./pictures.js";
import { keepFields, kept } from "./storage.js";
import { resumableEvents } from "./stream.js";
import { showConversation, showExchange } from "./transcript.js";

const PATH = "v1/chat/completions";
const [input, form, select] = ["message", "chat-form", "chat-model"].map(byId);
const saved = kept("chat", []);
/** Each is a message and its reply. One that got no answer stays only until the next is sent. */
let exchanges = saved.get();
let streaming = null;

const answered = () => exchanges.filter(({ answer }) => answer);

function messagesOf({ text, pictures, answer }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const asked = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  return answer ? [asked, { role: "assistant", content: answer }] : [asked];
}

function request(conversation) {
  const system = byId("system").value;
  return {
    model: select.value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...conversation.flatMap(messagesOf)],
    temperature: numberIn(byId("temperature")),
    max_tokens: numberIn(byId("max-tokens")),
    guided_regex: byId("regex").value || undefined,
  };
}

/** The next request, or with an empty box the last. */
function requestToCopy() {
  const [draft, earlier] = [{ text: input.value, pictures: attachedPictures() }, answered()];
  if (draft.text || draft.pictures.length) return request([...earlier, draft]);
  return request([...earlier.slice(0, -1), { text: "Hello", pictures: [], ...earlier.at(-1), answer: "" }]);
}

function save() {
  const settled = exchanges.map((it) => (it.isStreaming ? { ...it, isStreaming: false, note: "Stopped when the page closed" } : it));
  if (saved.set(settled)) return;
  const lost = "The pictures were too large to keep, and are no longer sent.";
  saved.set(settled.map((it) => (it.pictures.length ? { ...it, pictures: [], note: lost } : it)));
}

/** Streams the reply into the last exchange, and gives its figures. */
async function receive(exchange, signal) {
  const [began, body] = [performance.now(), { ...request(exchanges), stream: true, stream_options: { include_usage: true } }];
  let first, usage, finish, frame, wasResumed;
  function show(note) {
    exchange.note = note;
    frame ??= requestAnimationFrame(() => {
      frame = null;
      showExchange(exchange);
    });
  }
  function onBreak() {
    wasResumed = true;
    show("The connection broke. Resuming…");
  }
  for await (const event of resumableEvents(PATH, body, signal, onBreak)) {
    const { delta, finish_reason } = event.choices[0] ?? {};
    exchange.thought += delta?.reasoning_content ?? "";
    exchange.answer += delta?.content ?? "";
    if (exchange.thought || exchange.answer) first ??= performance.now();
    [usage, finish] = [event.usage ?? usage, finish_reason ?? finish];
    show("…");
  }
  const [tokens, seconds] = [usage.completion_tokens, (performance.now() - first) / 1000];
  return [
    format.plural(tokens, "token"),
    first && `first in ${format.seconds((first - began) / 1000)}`,
    tokens > 1 && seconds > 0.01 && `${format.count((tokens - 1) / seconds)} tokens/s`,
    finish === "length" && "cut at the limit",
    wasResumed && "resumed",
  ].filter(Boolean).join(" · ");
}

/** A message that got no answer goes back to the box, selected, so that Enter sends it again and typing replaces it. */
function giveBack(exchange) {
  exchange.note = `${exchange.note.replace(/\.$/, "")}. This message got no answer, so it will be left out of the chat.`;
  if (input.value || attachedPictures().length) return;
  input.value = exchange.text;
  input.setSelectionRange(0, input.value.length);
  exchange.pictures.forEach(attach);
}

async function send(controller) {
  if (!input.value.trim() && !attachedPictures().length) return;
  const exchange = { text: input.value, pictures: takePictures(), thought: "", answer: "", note: "…", isStreaming: true, hasFailed: false };
  [exchanges, input.value, streaming] = [[...answered(), exchange], "", controller];
  showConversation(exchanges);
  try {
    exchange.note = await receive(exchange, controller.signal);
  } catch (error) {
    exchange.hasFailed = !controller.signal.aborted;
    exchange.note = exchange.hasFailed ? error.message : "Stopped";
  }
  exchange.isStreaming = false;
  if (!exchange.answer && exchanges.includes(exchange)) giveBack(exchange);
  showExchange(exchange);
  save();
  curl.refresh();
}

/** Options last for the tab and are folded away, so their summary says which are set. */
function showOptions() {
  const changed = [...byId("options").querySelectorAll("input")].filter((field) => field.value !== field.defaultValue);
  const names = changed.map((field) => field.labels[0].textContent.trim().toLowerCase());
  setText(byId("options").firstElementChild, names.length ? `Options: ${names.join(", ")}` : "Options");
}

const curl = curlFor(() => ({ path: PATH, body: requestToCopy() }));
byId("options").after(curl.element);
keepFields(form);
form.addEventListener("input", () => {
  showOptions();
  curl.refresh();
});
// A browser cannot point at a wrong value that is folded away.
form.addEventListener("invalid", () => (byId("options").open = true), true);
byId("clear").addEventListener("click", () => {
  streaming?.abort();
  exchanges = [];
  takePictures();
  showConversation(exchanges);
  save();
  curl.refresh();
});
window.addEventListener("pagehide", save);
showOptions();
showConversation(exchanges);

export const chat = {
  id: "chat",
  title: "Chat",
  accepts: (model) => model.can_chat,
  element: byId("chat"),
  isBusy: runOnSubmit(form, byId("send"), send),
  models: modelChooser(select, curl.refresh),
};
