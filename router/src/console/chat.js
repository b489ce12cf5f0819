// The playground: one conversation, streamed from /v1/chat/completions.

import { call, events } from "./api.js";
import { byId, format, h, offer } from "./dom.js";
import { generates } from "./fleet.js";
import { attach, hasPictures, takePictures, thumbnail } from "./pictures.js";

const [transcript, input, form] = ["transcript", "message", "chat-form"].map(byId);
let history = [];
/** Present while a reply streams. */
let streaming = null;

export function offerModels(fleet) {
  const names = new Set(fleet.models.filter((model) => generates(model) && model.replicas.length).map(({ name }) => name));
  offer(byId("chat-model"), names.size ? [...names].map((name) => [name, name]) : [["", "No model can chat"]]);
}

function request(messages) {
  const [system, regex] = [byId("system").value, byId("regex").value];
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    model: byId("chat-model").value,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    guided_regex: regex || undefined,
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** Makes `change`, and stays at the end unless the reader has scrolled away from it. */
function following(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

/** Streams a reply into the two text nodes, and gives its figures. */
async function receive(messages, thought, answer, signal) {
  const began = performance.now();
  let first, usage, finish;
  for await (const event of events(await call("v1/chat/completions", { method: "POST", body: request(messages), signal }))) {
    const { delta, finish_reason } = event.choices[0] ?? {};
    const [reasoning, content] = [delta?.reasoning_content ?? "", delta?.content ?? ""];
    if (reasoning || content) first ??= performance.now();
    following(() => {
      thought.appendData(reasoning);
      answer.appendData(content);
    });
    [usage, finish] = [event.usage ?? usage, finish_reason ?? finish];
  }
  const [tokens, seconds] = [usage.completion_tokens, (performance.now() - first) / 1000];
  return [
    format.plural(tokens, "token"),
    first && `first in ${format.seconds((first - began) / 1000)}`,
    tokens > 1 && seconds > 0.01 && `${format.count((tokens - 1) / seconds)} tokens/s`,
    finish === "length" && "cut at the limit",
  ].filter(Boolean).join(" · ");
}

async function send(text) {
  const [conversation, pictures] = [history, takePictures()];
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, { type: "text", text }] : text;
  const [asked, thought, answer] = [{ role: "user", content }, new Text(), new Text()];
  const note = h("small", {}, "…");
  const reply = h("div", { class: "turn assistant", "aria-busy": true },
    h("p", { class: "thought" }, thought), h("p", { class: "text" }, answer), note);
  transcript.append(h("div", { class: "turn user" }, pictures.map(thumbnail), h("p", { class: "text" }, text)), reply);
  transcript.scrollTop = transcript.scrollHeight;
  [input.value, byId("send").textContent, streaming] = ["", "Stop", new AbortController()];
  let outcome;
  try {
    outcome = await receive([...conversation, asked], thought, answer, streaming.signal);
  } catch (error) {
    const wasStopped = streaming.signal.aborted;
    outcome = wasStopped ? "Stopped" : error.message;
    if (!wasStopped) note.className = "error";
    // A message that got no answer is not lost.
    if (!wasStopped && !answer.data) {
      input.value ||= text;
      pictures.forEach(attach);
    }
  }
  if (answer.data) conversation.push(asked, { role: "assistant", content: answer.data });
  following(() => (note.textContent = outcome));
  reply.removeAttribute("aria-busy");
  [byId("send").textContent, streaming] = ["Send", null];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (streaming) streaming.abort();
  else if (input.value.trim() || hasPictures()) send(input.value);
});
// A browser cannot point at a wrong value that is folded away.
form.addEventListener("invalid", () => (byId("options").open = true), true);
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!streaming) form.requestSubmit();
});
byId("playground").addEventListener("keydown", (event) => event.key === "Escape" && streaming?.abort());
byId("clear").addEventListener("click", () => {
  streaming?.abort();
  history = [];
  takePictures();
  transcript.replaceChildren();
});
