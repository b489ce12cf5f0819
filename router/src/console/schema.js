// Lists the fields of a schema in the OpenAPI document.

import { byId, h } from "./dom.js";
import { inline } from "./markdown.js";

export const openapi = JSON.parse(byId("document").textContent);

const resolve = (schema) => (schema.$ref ? resolve(openapi.components.schemas[schema.$ref.split("/").at(-1)]) : schema);
const choicesOf = (schema) => schema.oneOf ?? schema.anyOf ?? [];

/** Those of the objects that it is, or may be, or holds a list of. `outer` guards against a schema that holds itself. */
export function fieldsOf(given, outer = []) {
  const schema = resolve(given);
  if (outer.includes(schema)) return [];
  const inside = (part) => fieldsOf(part, [...outer, schema]);
  const own = Object.entries(schema.properties ?? {}).map(([name, field]) => ({ name, field, isRequired: schema.required?.includes(name) }));
  const optional = choicesOf(schema).flatMap(inside).map((each) => ({ ...each, isRequired: false }));
  const all = [...own, ...(schema.allOf ?? []).flatMap(inside), ...optional, ...(schema.items ? inside(schema.items) : [])];
  return all.filter(({ name }, at) => all.findIndex((other) => other.name === name) === at);
}

function typeOf(given, depth = 0) {
  const schema = resolve(given);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value));
  if (schema.allOf) return ["object"];
  if (choicesOf(schema).length) return [...new Set(choicesOf(schema).flatMap((choice) => typeOf(choice, depth)))];
  const list = () => (schema.items && depth < 3 ? `[${typeOf(schema.items, depth + 1).join(" | ")}]` : "list");
  // Null means absent, and so fits every optional field.
  return [schema.type ?? "any"].flat().filter((type) => type !== "null").map((type) => (type === "array" ? list() : type));
}

/** Prose from a doc comment, whose line breaks mean nothing. */
export const prose = (text) => inline(text.replaceAll("\n", " "));

function fieldView({ name, field, isRequired }) {
  const description = field.description ?? choicesOf(field).find((choice) => choice.description)?.description;
  return h("li", {},
    h("p", {}, h("code", { class: "name" }, name), " ", h("span", { class: "muted" }, typeOf(field).join(" | ")), isRequired && h("span", { class: "tag" }, "required")),
    description && h("p", {}, prose(description)),
    fieldsOf(field).length > 0 && fieldsView(`Fields of ${name}`, field));
}

/** Folded, and filled only when it is opened, since schemas nest without end. */
export function fieldsView(title, schema) {
  const fold = h("details", { class: "schema" }, h("summary", {}, title));
  fold.addEventListener("toggle", () => {
    const fields = fieldsOf(schema);
    fold.append(fields.length ? h("ul", {}, fields.map(fieldView)) : h("p", { class: "muted" }, typeOf(schema).join(" | ")));
  }, { once: true });
  return fold;
}
