// A request as a shell command, and buttons that copy.

import { h, setText } from "./dom.js";

/** Linux refuses an argument of more than 128 KiB, and a character may take three bytes. */
const LONGEST_ARGUMENT = 40_000;

const quote = (text) => (/^[\w:/.%-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** `keyVariable` names the shell variable that holds the key, so that no key is ever shown. */
export function curlCommand({ method = "POST", path, headers = {}, body, keyVariable }) {
  const json = typeof body === "object" ? JSON.stringify(body) : body;
  const isStream = /"stream": ?true/.test(json) || path.endsWith("_stream");
  const lines = [
    ["curl", isStream && "-N", method !== (json ? "POST" : "GET") && `-X ${method}`, quote(new URL(path, location.href).href)].filter(Boolean).join(" "),
    keyVariable && `-H "Authorization: Bearer $${keyVariable}"`,
    ...Object.entries({ ...(json && { "Content-Type": "application/json" }), ...headers }).map(([name, value]) => `-H ${quote(`${name}: ${value}`)}`),
    json && (json.length > LONGEST_ARGUMENT ? `-d @- <<'END'\n${json.replace(/[\r\n]/g, " ")}\nEND` : `--data-raw ${quote(json)}`),
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

async function copy(text, button) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers offer that only over HTTPS and on localhost.
  const source = h("textarea", { class: "offscreen" }, text);
  button.after(source);
  source.select();
  const wasCopied = document.execCommand("copy");
  source.remove();
  button.focus();
  if (!wasCopied) throw new Error("the browser refused");
}

export function copyButton(text) {
  const button = h("button", { type: "button", class: "copy" }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = await copy(text(), button).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  return button;
}

/** A folded view of the command for `request()`. Call `refresh` when that may have changed. */
export function curlView(request) {
  const [code, command] = [h("code"), () => curlCommand(request())];
  const element = h("details", { class: "curl" }, h("summary", {}, "As curl"), h("div", { class: "code" }, copyButton(command), h("pre", { tabindex: 0 }, code)));
  const refresh = () => element.open && setText(code, command());
  element.addEventListener("toggle", refresh);
  return { element, refresh };
}
