// The user's two keys, and the button that forgets them.

import { byId } from "./dom.js";
import { forgetTab, stored } from "./storage.js";

const forTab = stored("sessionStorage", "api-key");
let admin = "";

function offerSignOut() {
  byId("sign-out").hidden = !forTab.get() && !admin;
}

/** Forgotten when the tab closes. */
export const apiKey = {
  get: forTab.get,
  set(key) {
    forTab.set(key);
    offerSignOut();
  },
};

/** Never stored. */
export const adminKey = {
  get: () => admin,
  set(key) {
    admin = key;
    offerSignOut();
  },
};

/** Why a request with `key` as the admin key was refused, if the key is to blame. */
export function adminKeyFault(key, status, message) {
  if (status === 401) return key ? "The admin key is wrong. Enter the one that the server was given as --admin-key." : "Enter the admin key.";
  if (status === 403 && message.includes("needs the admin key")) return "That is an API key. This needs the admin key, which the server was given as --admin-key.";
}

byId("sign-out").addEventListener("click", () => {
  forgetTab();
  // Some browsers refill a form after a reload.
  document.querySelectorAll("form").forEach((form) => form.reset());
  location.reload();
});
// Going back may revive a page that holds keys which have been forgotten since.
window.addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
offerSignOut();
