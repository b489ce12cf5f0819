// Builds and updates the page. Strings only ever become text nodes and attribute values.

const SVG = new Set(["svg", "path", "line"]);

export const byId = (id) => document.getElementById(id);

/** An element. Children that are null, undefined or false are left out. */
export function h(tag, attributes = {}, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child != null && child !== false) node.append(child);
  return node;
}

/** Gives `parent` these children by changing as little as it can, so that focus and selections survive a poll. */
export function update(parent, children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const wanted = new Set(children.map(keyOf));
  [...parent.childNodes].filter((old) => !wanted.has(keyOf(old))).forEach((old) => old.remove());
  children.forEach((fresh, at) => {
    const old = parent.childNodes[at];
    if (!old || keyOf(old) !== keyOf(fresh)) return void parent.insertBefore(fresh, old ?? null);
    if (old.nodeType === Node.TEXT_NODE) return setText(old, fresh.data);
    for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    update(old, [...fresh.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** Writing the same text again would make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** `options` are pairs of a value and its label. The choice stays while it is offered. */
export function offer(select, options) {
  const chosen = select.value;
  update(select, options.map(([value, label]) => h("option", { value, "data-key": value }, label)));
  if (select.value !== chosen && options.some(([value]) => value === chosen)) select.value = chosen;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const format = {
  count: (value) => compact.format(value),
  percent: (share) => `${share > 0 && share < 0.1 ? Number((share * 100).toFixed(1)) : Math.round(share * 100)}%`,
  seconds: (value) => (value < 1 ? `${compact.format(value * 1000)} ms` : `${compact.format(value)} s`),
  bytes(value) {
    if (value >= 2 ** 30) return `${(value / 2 ** 30).toFixed(1)} GiB`;
    return value < 2 ** 20 ? `${Math.round(value / 2 ** 10)} KiB` : `${Math.round(value / 2 ** 20)} MiB`;
  },
  time: (date) => (date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString()),
  plural: (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`,
};
