// Offers a panel for each task that a served model has, and shows one at a time.

import { chat } from "./chat.js";
import { byId, h, update } from "./dom.js";
import { encoders } from "./encoders.js";
import { takesRequests } from "./fleet.js";
import { completion, image } from "./generators.js";
import { stored } from "./storage.js";

/** "Try" opens the first that accepts a model. */
const PANELS = [chat, completion, ...encoders, image];
const chosen = stored("sessionStorage", "panel");
let models = [];

function show() {
  const useful = PANELS.filter((panel) => models.some(panel.accepts) || panel.isBusy());
  const offered = useful.length ? useful : [chat];
  const shown = offered.find(({ id }) => id === chosen.get()) ?? offered[0];
  update(byId("tasks"), offered.map(({ id, title }) => h("button", { "data-key": id, "aria-pressed": id === shown.id }, title)));
  for (const panel of PANELS) panel.element.hidden = panel !== shown;
}

export function offerModels(fleet) {
  models = fleet.models.filter(takesRequests);
  for (const panel of PANELS) panel.models.offer([...new Set(models.filter(panel.accepts).map(({ name }) => name))]);
  show();
}

function focusInput() {
  byId("playground").querySelector(".panel:not([hidden]) textarea").focus();
}

byId("panels").append(...PANELS.map(({ element }) => element));
byId("tasks").addEventListener("click", ({ target }) => {
  if (!target.dataset.key) return;
  chosen.set(target.dataset.key);
  show();
});
byId("models").addEventListener("click", ({ target }) => {
  const model = models.find(({ name }) => name === target.dataset.try);
  const panel = model && PANELS.find(({ accepts }) => accepts(model));
  if (!panel) return;
  chosen.set(panel.id);
  panel.models.choose(model.name);
  show();
  focusInput();
});
document.querySelector(".skip").addEventListener("click", (event) => {
  event.preventDefault();
  focusInput();
});
show();
