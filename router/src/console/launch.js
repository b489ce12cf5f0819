// The dialog that launches a model. It follows the launch, and keeps its values until the model is ready.

import { callAsAdmin, stopModel } from "./admin.js";
import { byId, h, update } from "./dom.js";
import { isLaunching, launchView } from "./fleet.js";
import { adminKey } from "./keys.js";
import { keepFields } from "./storage.js";

const dialog = byId("launch");
const [form, error, progress, submit, hide, cancel] = ["form", ".error", ".following", ".primary", ".leave", ".cancel"].map((it) => dialog.querySelector(it));
/** The launch in progress: its `key` and a promise of its name, and once it is accepted its `name` and the `time`. */
let followed = null;
/** The name that the last launch still holds, if that failed. It is freed before the next. */
let failedName = null;

function otherSettings(text) {
  try {
    const settings = JSON.parse(text || "{}");
    if (settings?.constructor === Object) return settings;
  } catch { /* said below */ }
  throw new Error('The other settings must be a JSON object, such as {"quantize": "int8"}.');
}

function request({ model, served, replicas, shards, settings }) {
  const isFolder = /^\.{0,2}\//.test(model.trim());
  return {
    model_name: isFolder ? model.trim().split("/").findLast(Boolean) : model.trim(),
    model_path: isFolder ? model.trim() : undefined,
    model_uid: served.trim() || undefined,
    replicas: Number(replicas) || undefined,
    num_shard: Number(shards) || undefined,
    ...otherSettings(settings),
  };
}

function follow(launch, message = "") {
  const hadFocus = dialog.open && [submit, hide].includes(document.activeElement);
  [followed, error.textContent, submit.hidden, hide.hidden] = [launch, message, Boolean(launch), !launch];
  cancel.textContent = launch ? "Cancel the launch" : "Cancel";
  for (const field of form.querySelectorAll("input")) field.readOnly = Boolean(launch);
  update(progress, launch ? [h("p", { class: "muted" }, "Asking the server")] : []);
  if (hadFocus) (launch ? hide : submit).focus();
}

let freeing = Promise.resolve();

function freeFailedName(key) {
  const name = failedName;
  // If this fails, the failure merely stays in the list of models.
  if (name !== null) freeing = stopModel(name, key).then(() => (failedName = null), () => {});
  return freeing;
}

async function launch(fields, key) {
  const body = request(fields);
  await freeing;
  await freeFailedName(key);
  return (await callAsAdmin("v1/models?wait_ready=false", { method: "POST", body, key })).model_uid;
}

/** `askedAt` is when the poll began, since an earlier one may show an earlier launch of the same name. */
export function followLaunch({ models }, askedAt) {
  if (!models.some(({ name, state }) => name === failedName && state === "failed")) failedName = null;
  // Behind a load balancer, only some polls reach the server that launches it.
  const named = askedAt > followed?.time ? models.filter(({ name }) => name === followed.name) : [];
  // Other hosts may serve that name already.
  const model = named.find((each) => isLaunching(each) || each.state === "failed") ?? named[0];
  if (!model) return;
  const { key } = followed;
  if (isLaunching(model)) {
    update(progress, [launchView(model)]);
  } else if (model.state === "failed") {
    follow(null, `It could not be launched: ${model.cause}`);
    failedName = model.name;
    // Otherwise its card is the only sign of the failure.
    if (dialog.open) freeFailedName(key);
  } else {
    follow(null);
    form.reset();
    dialog.close();
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (followed) return;
  const fields = Object.fromEntries(new FormData(form));
  const key = fields.key.trim();
  const mine = { key, accepted: launch(fields, key) };
  follow(mine);
  try {
    [mine.name, mine.time] = [await mine.accepted, performance.now()];
  } catch (failure) {
    if (followed === mine) follow(null, failure.message);
  }
});
cancel.addEventListener("click", async () => {
  if (!followed) return dialog.close();
  const { accepted, key } = followed;
  follow(null);
  try {
    await stopModel(await accepted, key);
    dialog.close();
  } catch (failure) {
    error.textContent = failure.message;
  }
});
hide.addEventListener("click", () => dialog.close());
byId("open-launch").addEventListener("click", () => {
  // A launch that was left to run is shown on its card, which frees the form for another.
  if (followed) follow(null);
  form.elements.key.value = adminKey.get();
  dialog.showModal();
});
keepFields(form);
