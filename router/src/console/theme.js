// The button that chooses light or dark.

import { byId } from "./dom.js";
import { stored } from "./storage.js";

const THEMES = ["system", "light", "dark"];
const theme = stored("localStorage", "theme");

function showTheme(step) {
  const name = THEMES[(Math.max(0, THEMES.indexOf(theme.get())) + step) % THEMES.length];
  theme.set(name);
  document.documentElement.dataset.theme = name;
  byId("theme").textContent = `Theme: ${name}`;
}

byId("theme").addEventListener("click", () => showTheme(1));
showTheme(0);
