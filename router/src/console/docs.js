// The page at /docs: each route of the OpenAPI document, with its fields and examples.

import "./theme.js";
import { callForJson } from "./api.js";
import { byId, h } from "./dom.js";
import { exampleForm } from "./example.js";
import { adminKey, apiKey } from "./keys.js";
import { fieldsView, openapi, prose } from "./schema.js";

/** By tag, in the order shown. */
const TITLES = {
  openai: "OpenAI's API",
  anthropic: "Anthropic's API",
  tgi: "Text Generation Inference's API",
  encoders: "Embedding, reranking and classifying",
  images: "Images",
  tokens: "Tokens",
  models: "Models and adapters",
  status: "Health and load",
};

const routes = Object.entries(openapi.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => ({ method: method.toUpperCase(), path, operation })));
/** Those of the routes that have been opened. */
const forms = [];
/** Null until the server has listed them. */
let models = null;
let lastAsked = null;

async function findModels() {
  const [key, mine] = [apiKey.get() || adminKey.get(), (lastAsked = {})];
  const { data = null, error } = await callForJson("v1/models", { key }).catch((thrown) => ({ error: thrown }));
  if (mine !== lastAsked) return;
  models = data;
  const refused = key ? `The server refused that ${apiKey.get() ? "API" : "admin"} key.` : "This server needs an API key to run the examples. It is kept until the tab closes.";
  const served = models?.length ? `The examples use the models of this server: ${models.map(({ id, task }) => `${id} (${task})`).join(", ")}.` : "This server has no model yet.";
  byId("served").textContent = error?.status === 401 ? refused : (error?.message ?? served);
  byId("served").classList.toggle("error", Boolean(error) && (error.status !== 401 || Boolean(key)));
  forms.forEach(({ offerModels }) => offerModels(models));
}

function referenceView({ parameters = [], requestBody, responses }) {
  const parameter = ({ name, in: place, description = "" }) => h("p", {}, h("code", { class: "name" }, name), ` in the ${place}${description && ". "}`, prose(description));
  const reply = ([status, { description, content = {} }]) => {
    const title = `${status === "default" ? "Other statuses" : `Status ${status}`}: ${description.replaceAll("`", "")}`;
    const views = Object.entries(content).filter(([, { schema }]) => schema).map(([type, { schema }]) =>
      type === "text/event-stream" ? fieldsView("Each event of a stream", schema.properties.data.contentSchema ?? {}) : fieldsView(title, schema));
    return views.length ? views : h("p", { class: "muted" }, title);
  };
  const schema = requestBody?.content["application/json"]?.schema;
  return h("div", { class: "reference" }, parameters.map(parameter), schema && fieldsView("Fields of the request", schema), Object.entries(responses).flatMap(reply));
}

function routeView(route) {
  const { method, path, operation } = route;
  const fold = h("details", { class: "route", id: `${method}-${path}` },
    h("summary", {}, h("b", { class: `method ${method}` }, method), " ", h("code", {}, path), " ", h("span", { class: "muted" }, prose(operation.summary ?? ""))));
  fold.addEventListener("toggle", () => {
    const example = exampleForm(route, findModels);
    example.offerModels(models);
    forms.push(example);
    fold.append(h("div", { class: "inside" }, operation.description && h("p", {}, prose(operation.description)), example.form, referenceView(operation)));
  }, { once: true });
  // So that the address can be shared.
  fold.addEventListener("toggle", () => fold.open && history.replaceState(null, "", `#${encodeURI(fold.id)}`));
  return fold;
}

function openLinkedRoute() {
  const fold = [...document.querySelectorAll(".route")].find(({ id }) => `#${encodeURI(id)}` === location.hash);
  if (!fold) return;
  fold.open = true;
  fold.scrollIntoView();
}

const tagOf = ({ operation }) => operation.tags?.[0] ?? "other";
for (const tag of new Set([...Object.keys(TITLES), ...routes.map(tagOf)])) {
  byId("routes").append(h("section", {}, h("h2", {}, TITLES[tag] ?? tag), h("div", { class: "card" }, routes.filter((route) => tagOf(route) === tag).map(routeView))));
}

byId("filter").addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  for (const section of byId("routes").children) {
    const folds = [...section.querySelectorAll(".route")];
    for (const fold of folds) fold.hidden = !words.every((word) => `${section.firstChild.textContent} ${fold.firstChild.textContent}`.toLowerCase().includes(word));
    section.hidden = folds.every(({ hidden }) => hidden);
  }
  byId("no-routes").hidden = [...byId("routes").children].some(({ hidden }) => !hidden);
});

function useKeys(event) {
  event.preventDefault();
  apiKey.set(byId("key").value.trim());
  adminKey.set(byId("admin-key").value.trim());
  findModels();
}
// Leaving a field counts too, so a key that was typed is never ignored.
for (const type of ["submit", "change"]) byId("keys").addEventListener(type, useKeys);
byId("key").value = apiKey.get();
// The route itself may need a key, which a link cannot send.
byId("save-document").href = URL.createObjectURL(new Blob([byId("document").textContent], { type: "application/json" }));
window.addEventListener("hashchange", openLinkedRoute);
openLinkedRoute();
findModels();
