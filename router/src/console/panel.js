// What the playground's panels share, and the panel for a task that is one form, one request and one result.

import { curlView } from "./curl.js";
import { byId, format, h, offer, setText } from "./dom.js";
import { apiKey } from "./keys.js";
import { keepFields, stored } from "./storage.js";

export const numberIn = (field) => (field.value === "" ? undefined : field.valueAsNumber);

/** The command for the `path` and `body` that `request()` gives. */
export const curlFor = (request) => curlView(() => ({ ...request(), keyVariable: apiKey.get() && "API_KEY" }));

/** Keeps the model chosen in `select` for the tab. */
export function modelChooser(select, onChange) {
  const chosen = stored("sessionStorage", select.id);
  function choose(name) {
    chosen.set(name);
    select.value = name;
    onChange();
  }
  select.addEventListener("change", () => choose(select.value));
  return {
    choose,
    offer(names) {
      offer(select, names.length ? names.map((name) => [name, name]) : [["", "No model is ready"]]);
      if (names.includes(chosen.get()) && select.value !== chosen.get()) select.value = chosen.get();
      onChange();
    },
  };
}

/**
 * Calls `work` with an `AbortController` when `form` is submitted. Meanwhile `button` and Esc stop it, whatever the form's
 * fields hold. Gives a function that says whether it is at work.
 */
export function runOnSubmit(form, button, work) {
  const label = button.textContent;
  let running = null;
  button.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  form.closest(".panel").addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    const sends = event.target.matches("[data-enter-sends]") ? !event.shiftKey : event.ctrlKey || event.metaKey;
    // Enter in an input would press the button, which now stops.
    if (sends || (running && event.target.matches("input"))) event.preventDefault();
    if (sends && !running) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    [running, button.textContent] = [new AbortController(), "Stop"];
    await work(running).catch(reportError);
    [running, button.textContent] = [null, label];
  });
  return () => running !== null;
}

/** A field with `rows` is a text area. Its other properties become attributes. */
function fieldView(id, { label, value = "", ...attributes }) {
  const control = attributes.rows ? h("textarea", { id, required: "", ...attributes }, value) : h("input", { id, value, ...attributes });
  return h("label", { class: attributes.rows ? "wide" : "" }, label, control);
}

/**
 * `path` may be a function of the model's name. `body` makes a request of the fields' elements, by name. `run` sends it
 * and fills `output`, and gives the figures to show beside its time.
 */
export function taskPanel({ id, title, verb, accepts, path, fields, body, run }) {
  const [select, button] = [h("select", { id: `${id}-model`, "aria-label": "Model" }), h("button", { class: "primary run" }, verb)];
  const [output, note] = [h("div", { id: `${id}-output`, class: "output" }), h("p", { id: `${id}-note`, class: "muted", role: "status" })];
  const controls = () => Object.fromEntries(Object.keys(fields).map((name) => [name, byId(`${id}-${name}`)]));
  const request = () => ({ path: typeof path === "string" ? path : path(select.value), body: { model: select.value, ...body(controls()) } });
  const curl = curlFor(request);
  const form = h("form", { id: `${id}-form` },
    h("div", { class: "fields" }, Object.entries(fields).map(([name, field]) => fieldView(`${id}-${name}`, field))),
    h("div", { class: "actions" }, button, note), output, curl.element);
  const element = h("div", { id, class: "panel", hidden: "" }, h("div", { class: "bar" }, select), form);
  keepFields(form);
  form.addEventListener("input", curl.refresh);

  const isBusy = runOnSubmit(form, button, async ({ signal }) => {
    const began = performance.now();
    [note.className, note.textContent] = ["muted", "Waiting"];
    output.replaceChildren();
    try {
      const figures = await run({ ...request(), signal, output, say: (text) => setText(note, text) });
      note.textContent = [...figures, format.seconds((performance.now() - began) / 1000)].filter(Boolean).join(" · ");
    } catch (error) {
      [note.className, note.textContent] = signal.aborted ? ["muted", "Stopped"] : ["error", error.message];
    }
  });
  return { id, title, accepts, element, isBusy, models: modelChooser(select, curl.refresh) };
}
