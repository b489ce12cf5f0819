// Launching and stopping models. The admin key is kept only while the page is open.

import { call } from "./api.js";
import { byId } from "./dom.js";

let adminKey = "";

/** Makes a dialog call `act` with its fields, and close unless that throws. Returns the means to open it. */
function wire(dialog, act) {
  const [form, error] = [dialog.querySelector("form"), dialog.querySelector(".error")];
  let opening = null;
  dialog.querySelector("[type=button]").addEventListener("click", () => dialog.close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    const [fields, mine] = [Object.fromEntries(new FormData(form)), opening];
    [error.textContent, form.ariaBusy] = ["", "true"];
    const failure = await act(fields).then(() => null, (thrown) => thrown);
    if (!failure) adminKey = fields.key;
    // A long drain may end after the dialog has been opened for another model.
    if (mine !== opening) return;
    form.ariaBusy = null;
    if (failure) error.textContent = failure.message;
    else dialog.close();
  });
  return () => {
    form.reset();
    [opening, form.ariaBusy, error.textContent, form.elements.key.value] = [{}, null, "", adminKey];
    dialog.showModal();
  };
}

function otherSettings(text) {
  try {
    const settings = JSON.parse(text || "{}");
    if (settings?.constructor === Object) return settings;
  } catch { /* said below */ }
  throw new Error('The other settings must be a JSON object, such as {"quantize": "int8"}.');
}

const openLaunch = wire(byId("launch"), async ({ model, served, replicas, shards, settings, key }) => {
  const isFolder = /^\.{0,2}\//.test(model.trim());
  const body = {
    model_name: isFolder ? model.trim().split("/").findLast(Boolean) : model.trim(),
    model_path: isFolder ? model.trim() : undefined,
    model_uid: served.trim() || undefined,
    replicas: Number(replicas) || undefined,
    num_shard: Number(shards) || undefined,
    ...otherSettings(settings),
  };
  await call("v1/models?wait_ready=false", { method: "POST", body, key });
});

let doomed = "";
const openStop = wire(byId("stop"), ({ key }) => call(`v1/models/${encodeURIComponent(doomed)}`, { method: "DELETE", key }));

byId("open-launch").addEventListener("click", openLaunch);
byId("models").addEventListener("click", ({ target }) => {
  if (target.dataset.stop === undefined) return;
  doomed = target.dataset.stop;
  byId("stop-title").textContent = `Stop ${doomed}?`;
  openStop();
});
