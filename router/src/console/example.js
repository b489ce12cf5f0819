// The form that edits and runs the examples of one route.

import { Unreachable, callForJson, send } from "./api.js";
import { curlView } from "./curl.js";
import { format, h, setText } from "./dom.js";
import { adminKey, adminKeyFault, apiKey } from "./keys.js";
import { runOnSubmit } from "./panel.js";
import { fieldsOf, openapi, prose } from "./schema.js";

/** More of a reply would make the page slow. */
const SHOWN_CHARACTERS = 100_000;
const KINDS = {
  any: "a model",
  chat: "a model with a chat template",
  generate: "a model that generates text",
  embed: "an embedding model",
  rerank: "a reranker",
  classify: "a classifier",
  token_classify: "a model that labels tokens",
  image: "a model that makes images",
};

/** JSON with each part on one line where it fits. */
function pretty(value, indent = "") {
  const flat = JSON.stringify(value, null, 1).replace(/(?<=[[{])\n *|\n *(?=[\]}])/g, "").replace(/\n */g, " ");
  const isNumbers = Array.isArray(value) && value.every((item) => typeof item === "number");
  if (typeof value !== "object" || value === null || isNumbers || indent.length + flat.length <= 80) return flat;
  const [inner, isList] = [`${indent}  `, Array.isArray(value)];
  const lines = Object.entries(value).map(([key, part]) => `${inner}${isList ? "" : `${JSON.stringify(key)}: `}${pretty(part, inner)}`);
  return `${isList ? "[" : "{"}\n${lines.join(",\n")}\n${indent}${isList ? "]" : "}"}`;
}

function parseOrNull(text) {
  try { return JSON.parse(text); } catch { return null; }
}

const modelFor = ({ needs }, models) => models?.find(({ task, model_ability }) => ["any", task, ...model_ability].includes(needs))?.id;

/** The path is relative to the page, and so stays under a proxy's prefix and on this server. */
const relative = (path) => `./${path.trim().replace(/^\/+/, "")}`;

/** Runs the first example of `route`, for the id of what that makes. */
async function makeId(route, model, signal) {
  const [method, path] = route.split(" ");
  const [{ body }] = openapi.paths[path][method.toLowerCase()]["x-examples"];
  return (await callForJson(relative(path), { method, body: { model, ...body }, key: apiKey.get() || adminKey.get(), signal })).id;
}

/** Shows a reply as it comes, and gives its text. */
async function showReply(response, output) {
  const [shown, reader] = [new Text(), response.body?.pipeThrough(new TextDecoderStream()).getReader()];
  const cut = (text) => (text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)}\n… the rest is not shown` : text);
  let text = "";
  output.append(h("pre", { tabindex: 0 }, shown));
  while (reader) {
    const { value, done } = await reader.read().catch(() => Promise.reject(new Unreachable("The connection broke before the reply ended.")));
    if (done) break;
    text += value;
    if (shown.length <= SHOWN_CHARACTERS) shown.data = cut(text);
  }
  const json = parseOrNull(text);
  shown.data = cut(json ? pretty(json).replace(/("(?:data:image[^",]*,)?[\w+/]{60})[\w+/=]{200,}"/g, '$1…"') : text) || "(no body)";
  for (const { url, b64_json } of Array.isArray(json?.data) ? json.data : []) {
    if (b64_json || url?.startsWith("data:image/")) output.append(h("img", { src: url ?? `data:image/png;base64,${b64_json}`, alt: "The image in the reply" }));
  }
  return text;
}

/** Gives the form, and `offerModels`, which fits the example to what the server has unless it has been edited. */
export function exampleForm({ method, path, operation }, afterRun) {
  const examples = operation["x-examples"] ?? [{ summary: "Your own request", body: operation.requestBody && {} }];
  const schema = operation.requestBody?.content["application/json"]?.schema;
  const takesModel = schema && fieldsOf(schema).some(({ name }) => name === "model");
  const select = h("select", { name: "example" }, examples.map(({ summary }) => h("option", {}, summary)));
  const target = h("input", { name: "path", required: "", spellcheck: false });
  const editor = h("textarea", { name: "body", spellcheck: false, autocapitalize: "off" });
  const [hint, lack, output] = [h("p", { class: "muted" }), h("p", { class: "cause" }), h("div", { class: "output" })];
  const [button, status] = [h("button", { class: "primary run" }, "Run"), h("p", { role: "status" })];
  let [models, isEdited] = [null, false];

  const example = () => examples[select.selectedIndex];
  const key = () => (example().admin ? adminKey.get() : apiKey.get() || adminKey.get());
  const request = () => ({ method, path: relative(target.value), headers: example().headers, body: schema && editor.value });
  const curl = curlView(() => ({ ...request(), keyVariable: example().admin ? "ADMIN_KEY" : key() && "API_KEY" }));
  const form = h("form", { class: "panel example" },
    h("div", { class: "fields" },
      examples.length > 1 && h("label", {}, "Example", select),
      h("label", {}, "Path", target),
      schema && h("label", { class: "wide" }, "Body", editor)),
    hint, lack, h("div", { class: "actions" }, button, status), output, curl.element);

  function fill() {
    const { needs, body, note = "", headers = {}, path: template = path } = example();
    const model = modelFor(example(), models);
    if (!isEdited) {
      target.value = template.replace("{model}", encodeURIComponent(model ?? "MODEL").replaceAll("%2F", "/"));
      editor.value = body ? pretty({ ...(takesModel && model && { model }), ...body }) : "";
      editor.rows = Math.min(16, editor.value.split("\n").length + 1);
    }
    hint.replaceChildren(...prose([...Object.entries(headers).map(([name, value]) => `It sends the header \`${name}: ${value}\`.`), note].join(" ").trim()));
    setText(lack, needs && models && !model ? `This example needs ${KINDS[needs]}, and the server has none.` : "");
    curl.refresh();
  }

  async function run(signal) {
    const { id_from: maker, admin } = example();
    if (maker && target.value.includes("{id}")) {
      [target.value, isEdited] = [target.value.replace("{id}", await makeId(maker, modelFor(example(), models), signal)), true];
      curl.refresh();
    }
    const [began, { path: url, ...options }] = [performance.now(), request()];
    const response = await send(url, { ...options, key: key(), signal });
    const text = await showReply(response, output);
    const keyFault = admin ? adminKeyFault(key(), response.status, text) : response.status === 401 && (key() ? "The API key is wrong." : "Enter an API key at the top.");
    status.className = response.ok ? "muted" : "error";
    status.textContent = [`Status ${response.status}`, format.seconds((performance.now() - began) / 1000), keyFault].filter(Boolean).join(" · ");
  }

  runOnSubmit(form, button, async ({ signal }) => {
    [status.className, status.textContent] = ["muted", "Waiting"];
    output.replaceChildren();
    await run(signal).catch((error) => ([status.className, status.textContent] = signal.aborted ? ["muted", "Stopped"] : ["error", error.message]));
    if (example().admin) afterRun();
  });
  form.addEventListener("input", (event) => {
    isEdited = event.target !== select;
    if (!isEdited) [status, output].forEach((part) => part.replaceChildren());
    fill();
  });
  return {
    form,
    offerModels(served) {
      models = served;
      fill();
    },
  };
}
