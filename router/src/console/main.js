// Polls /v1/fleet, asks for a key when the server does, and keeps the theme.

import "./admin.js";
import { apiKey, call, stored } from "./api.js";
import { draw, record } from "./charts.js";
import { offerModels } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showFleet, showHealth } from "./fleet.js";
import { offerImageModels } from "./images.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const THEMES = ["system", "light", "dark"];

const keyForm = byId("key-form");
/** While it is, polls would only be refused. */
let isKeyWanted = false;

function askForKey(hint) {
  setText(byId("key-hint"), hint);
  keyForm.hidden = false;
  byId("key").select();
  byId("key").focus();
}

async function poll() {
  const key = apiKey.get();
  let fleet;
  try {
    fleet = await (await call("v1/fleet", { key, signal: AbortSignal.timeout(PATIENCE_MS) })).json();
  } catch (error) {
    if (key !== apiKey.get()) return;
    isKeyWanted = error.status === 401;
    showHealth(isKeyWanted ? "Needs a key" : "Unreachable", isKeyWanted ? "busy" : "bad");
    if (isKeyWanted) askForKey(key ? "The server refused that key." : "This server needs a key. It is kept until the tab closes.");
  }
  document.body.classList.toggle("stale", !fleet);
  if (!fleet) return;
  byId("open-key").hidden = !key;
  showFleet(fleet);
  record(fleet);
  offerModels(fleet);
  offerImageModels(fleet);
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.set(byId("key").value.trim());
  [keyForm.hidden, isKeyWanted] = [true, false];
});
byId("open-key").addEventListener("click", () => (keyForm.hidden ? askForKey("") : (keyForm.hidden = !isKeyWanted)));
byId("scope").addEventListener("change", draw);

const theme = stored("localStorage", "shardfleet-theme");
function showTheme(step) {
  const name = THEMES[(Math.max(0, THEMES.indexOf(theme.get())) + step) % THEMES.length];
  theme.set(name);
  document.documentElement.dataset.theme = name;
  byId("theme").textContent = `Theme: ${name}`;
}
byId("theme").addEventListener("click", () => showTheme(1));
showTheme(0);
draw();

(async () => {
  for (;;) {
    if (!document.hidden && !isKeyWanted) await poll().catch(reportError);
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
})();
