// Shows the chat's exchanges, and follows a growing reply until the reader scrolls up.

import { copyButton } from "./curl.js";
import { byId, h, setText, update } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

const [transcript, latest] = ["transcript", "latest"].map(byId);
/** A reader who scrolls down to within this of the end has reached it, though the reply has grown meanwhile. */
const SLACK_PX = 40;
const KEYS_UP = ["ArrowUp", "PageUp", "Home"];
const views = new WeakMap();
let [isFollowing, lastTop] = [true, 0];

/** It goes by the direction of the scroll, since one step of a reply can add more than any margin would allow for. */
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  const below = scrollHeight - scrollTop - clientHeight;
  if (scrollTop > lastTop && below <= SLACK_PX) isFollowing = true;
  // A box that grows pulls the position up too, but leaves it at the end.
  else if (scrollTop < lastTop && below > 1) isFollowing = false;
  [lastTop, latest.hidden] = [scrollTop, isFollowing];
}

/** A smooth scroll starts too gently to be noticed before the next token undoes it. */
function letGo() {
  noteScroll();
  if (transcript.scrollTop > 0) isFollowing = false;
}

function follow() {
  if (isFollowing) transcript.scrollTop = transcript.scrollHeight;
  lastTop = transcript.scrollTop;
}

function jumpToEnd() {
  [isFollowing, latest.hidden] = [true, true];
  follow();
}

function viewOf(exchange) {
  if (views.has(exchange)) return views.get(exchange);
  const [thought, answer, note] = [h("div", { class: "markdown" }), h("div", { class: "text markdown" }), h("small")];
  const fold = h("details", { class: "thought" }, h("summary"), thought);
  const copy = copyButton(() => exchange.answer);
  const asked = h("div", { class: "turn user" }, exchange.pictures.map(thumbnail), h("p", { class: "text" }, exchange.text));
  const reply = h("div", { class: "turn assistant" }, fold, answer, h("div", { class: "foot" }, note, copy));
  views.set(exchange, { asked, reply, fold, thought, answer, note, copy });
  return views.get(exchange);
}

/** Shows what has changed in one exchange. */
export function showExchange(exchange) {
  const { asked, reply, fold, thought, answer, note, copy } = viewOf(exchange);
  const { isStreaming } = exchange;
  noteScroll();
  fold.hidden = !exchange.thought.trim();
  setText(fold.firstChild, isStreaming && !exchange.answer ? "Thinking…" : "Thoughts");
  update(thought, markdown(exchange.thought));
  update(answer, markdown(exchange.answer));
  setText(note, exchange.note);
  note.classList.toggle("error", exchange.hasFailed);
  copy.hidden = isStreaming || !exchange.answer;
  asked.classList.toggle("unsent", !isStreaming && !exchange.answer);
  reply.ariaBusy = isStreaming ? "true" : null;
  follow();
}

export function showConversation(exchanges) {
  exchanges.filter((exchange) => !views.has(exchange)).forEach(showExchange);
  const turns = exchanges.map(viewOf).flatMap(({ asked, reply }) => [asked, reply]);
  // Those that stay are left alone, or a screen reader would read them again.
  [...transcript.children].filter((turn) => !turns.includes(turn)).forEach((turn) => turn.remove());
  transcript.append(...turns.filter((turn) => !turn.isConnected));
  jumpToEnd();
}

transcript.addEventListener("scroll", noteScroll);
transcript.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && letGo(), { passive: true });
transcript.addEventListener("keydown", ({ key }) => KEYS_UP.includes(key) && letGo());
// A picture has no height until it has loaded.
transcript.addEventListener("load", follow, true);
new ResizeObserver(follow).observe(transcript);
latest.addEventListener("click", () => {
  jumpToEnd();
  transcript.focus();
});
