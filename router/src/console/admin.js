// Calls that need the admin key, and the dialog that stops a model.

import { callForJson } from "./api.js";
import { byId, setText } from "./dom.js";
import { adminKey, adminKeyFault } from "./keys.js";

const WHY_OFF = {
  no_admin_key: "Launching and stopping are off. To turn them on, start the server with --admin-key KEY.",
  no_launcher: "This is a router alone, which starts no models. To launch or stop one, open the console of a server started with shardfleet serve --admin-key KEY.",
};

export function offerAdmin({ launching }) {
  byId("open-launch").hidden = launching !== "on";
  byId("admin-off").hidden = launching === "on";
  setText(byId("admin-off"), WHY_OFF[launching] ?? "");
}

/** Remembers a key that was accepted, and says so when a key is to blame. */
export async function callAsAdmin(path, { key, ...options }) {
  try {
    const reply = await callForJson(path, { key, ...options });
    adminKey.set(key);
    return reply;
  } catch (error) {
    error.message = adminKeyFault(key, error.status, error.message) ?? error.message;
    throw error;
  }
}

export async function stopModel(name, key) {
  // The command line can still give such a name, and an older state file can hold one.
  if (name === "." || name === "..") throw new Error(`No URL can hold this name. Run: shardfleet models stop ${name}`);
  await callAsAdmin(`v1/models/${encodeURIComponent(name)}`, { method: "DELETE", key });
}

const dialog = byId("stop");
const [form, error, note, confirm, leave] = ["form", ".error", "[role=status]", ".danger", ".leave"].map((it) => dialog.querySelector(it));
/** The model that the dialog was last opened for. */
let subject = null;

/** A stop that has begun cannot be called off, so no button may say that it can. */
function showStopping(isStopping) {
  [confirm.hidden, form.elements.key.readOnly, leave.textContent] = [isStopping, isStopping, isStopping ? "Close" : "Cancel"];
  note.textContent = isStopping
    ? "Stopping: it waits for its open requests to finish. Closing this does not call it off."
    : "Its open requests finish first. New ones are refused.";
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (confirm.hidden) return;
  const mine = subject;
  error.textContent = "";
  showStopping(true);
  leave.focus();
  const failure = await stopModel(mine.name, form.elements.key.value.trim()).then(() => null, (thrown) => thrown);
  // A long drain may end after the dialog has been opened for another model.
  if (mine !== subject) return;
  if (!failure) return dialog.close();
  showStopping(false);
  error.textContent = failure.message;
  form.elements.key.select();
  form.elements.key.focus();
});
leave.addEventListener("click", () => dialog.close());
byId("models").addEventListener("click", ({ target }) => {
  if (target.dataset.stop === undefined) return;
  subject = { name: target.dataset.stop };
  [byId("stop-title").textContent, confirm.textContent] = [`${target.textContent} ${subject.name}?`, target.textContent];
  [error.textContent, form.elements.key.value] = ["", adminKey.get()];
  showStopping(false);
  dialog.showModal();
});
