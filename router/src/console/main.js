// The console: polls /v1/fleet, and asks for a key when the server does.

import "./theme.js";
import { offerAdmin } from "./admin.js";
import { callForJson } from "./api.js";
import { draw, record } from "./charts.js";
import { byId, format, setText } from "./dom.js";
import { showFleet, showHealth } from "./fleet.js";
import { apiKey } from "./keys.js";
import { followLaunch } from "./launch.js";
import { offerModels } from "./playground.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;

const keyForm = byId("key-form");
/** While it is, polls would only be refused. */
let isKeyWanted = false;
let lastAnswer = null;

function askForKey(hint) {
  setText(byId("key-hint"), hint);
  keyForm.hidden = false;
  byId("key").select();
  byId("key").focus();
}

function showStale(isStale) {
  const cause = isKeyWanted ? "The server no longer takes this API key." : "The server is not answering. The console keeps trying.";
  const age = lastAnswer && ` The figures below are stale: they are from ${format.time(lastAnswer)}.`;
  document.body.classList.toggle("stale", isStale);
  byId("stale").hidden = !isStale || (isKeyWanted && !lastAnswer);
  setText(byId("stale"), isStale ? cause + (age ?? "") : "");
  draw(isStale ? lastAnswer : null);
}

async function poll() {
  const [key, askedAt] = [apiKey.get(), performance.now()];
  let fleet;
  try {
    fleet = await callForJson("v1/fleet", { key, signal: AbortSignal.timeout(PATIENCE_MS) });
  } catch (error) {
    if (key !== apiKey.get()) return;
    isKeyWanted = error.status === 401;
    showHealth(isKeyWanted ? "Needs a key" : "Unreachable", isKeyWanted ? "busy" : "bad");
    if (isKeyWanted) askForKey(key ? "The server refused that API key." : "This server needs an API key. It is kept until the tab closes.");
    return showStale(true);
  }
  lastAnswer = new Date();
  showFleet(fleet);
  record(fleet);
  offerAdmin(fleet);
  offerModels(fleet);
  followLaunch(fleet, askedAt);
  showStale(false);
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.set(byId("key").value.trim());
  [keyForm.hidden, isKeyWanted] = [true, false];
});
draw(null);

(async () => {
  for (;;) {
    if (!document.hidden && !isKeyWanted) await poll().catch(reportError);
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
})();
