// What the pages remember. Web storage may be forbidden or full, in which case a value lasts as long as the page.

const PREFIX = "shardfleet-";
let isForgotten = false;

/** A text in `storage`, which is "sessionStorage" (for the tab) or "localStorage". `set` says whether it was saved. */
export function stored(storage, name) {
  let value = "";
  try { value = window[storage].getItem(PREFIX + name) ?? ""; } catch { /* forbidden */ }
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        // An older value must not outlive one that does not fit.
        window[storage].removeItem(PREFIX + name);
        if (!isForgotten) window[storage].setItem(PREFIX + name, next);
        return true;
      } catch {
        return false;
      }
    },
  };
}

/** A JSON value that lasts until the tab closes. */
export function kept(name, initial) {
  const text = stored("sessionStorage", name);
  return {
    get() {
      try { return JSON.parse(text.get()); } catch { return initial; }
    },
    set: (value) => text.set(JSON.stringify(value)),
  };
}

/** Restores what was typed in a form, passwords aside, and keeps it for the tab. */
export function keepFields(form) {
  const values = kept(form.id, {});
  const fields = [...form.querySelectorAll("textarea, input:not([type=password], [type=file])")];
  for (const field of fields) field.value = values.get()[field.id || field.name] ?? field.value;
  const save = () => values.set(Object.fromEntries(fields.map((field) => [field.id || field.name, field.value])));
  form.addEventListener("input", save);
  // A script's changes send no event.
  window.addEventListener("pagehide", save);
}

/** Nothing is saved afterwards, since the page would save its state again as it unloads. */
export function forgetTab() {
  isForgotten = true;
  try {
    Object.keys(sessionStorage).filter((name) => name.startsWith(PREFIX)).forEach((name) => sessionStorage.removeItem(name));
  } catch { /* forbidden */ }
}
