// The Markdown that models write, as elements. It never parses HTML, so markup in a reply stays text, and it loads no
// picture. Unfinished syntax, as in a reply that is still streaming, stays text too.

import { h } from "./dom.js";

/** Deeper nesting stays text, so that no reply can exhaust the stack. */
const MAX_DEPTH = 12;

const FENCE = /^\s*(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;

/** Each has a bounded length, so that marks which never close cost linear time. */
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
  /(?<url>https?:\/\/[^\s<>]{0,2000}[^\s<>.,:;!?"')\]*_])/,
  /\*\*(?<strong>\S.{0,2000}?)(?<!\s)\*\*(?!\*)/,
  /(?<!\w)__(?<strong2>\S.{0,2000}?)(?<!\s)__(?!\w)/,
  /(?<![\w*])\*(?<em>[^\s*](?:[^*]|\*\*){0,2000}?)(?<!\s)\*(?!\*)/,
  /(?<!\w)_(?<em2>[^\s_][^_]{0,2000}?)(?<!\s)_(?!\w)/,
  /~~(?<del>\S.{0,2000}?)~~/,
].map(({ source }) => source).join("|"), "gs");

function link(target, ...label) {
  return h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, ...label);
}

function span({ 0: whole, groups }, depth) {
  const { escaped, code, label, target, url, strong = groups.strong2, em = groups.em2, del } = groups;
  if (escaped) return escaped;
  if (code) return h("code", {}, code);
  if (url) return link(url, url);
  if (target) return /^(https?:\/\/|mailto:)/i.test(target) ? link(target, label ? inline(label, depth + 1) : target) : whole;
  return h(strong ? "strong" : em ? "em" : "del", {}, inline(strong ?? em ?? del, depth + 1));
}

/** The texts and elements of one paragraph. */
export function inline(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(at, match.index), span(match, depth));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)].filter(Boolean);
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

/** The index of the first line from `start` on that fails `belongs`. */
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

// Each of these reads the block that starts at the line `at`, and gives it with the index of the line after it.

function codeBlock(lines, at) {
  const [, fence] = FENCE.exec(lines[at]);
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indentOf(lines[at])));
  return [h("pre", { tabindex: 0 }, h("code", {}, code.join("\n"))), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  // Below the page's own headings.
  return [h(`h${Math.min(6, marks.length + 2)}`, {}, inline(text)), at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return [h("blockquote", {}, blocks(lines.slice(at, end).map((line) => line.replace(QUOTE, "")), depth + 1)), end];
}

function list(lines, start, depth) {
  const [, { length: indent }, first] = ITEM.exec(lines[start]);
  const items = [];
  let at = start;
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !first && !RULE.test(lines[at]); ) {
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    items.push(h("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [first ? h("ol", { start: Number(first) }, items) : h("ul", {}, items), at];
}

function table(lines, at) {
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (tag, line) => h("tr", {}, cells(line).map((cell) => h(tag, {}, inline(cell.trim().replaceAll("\\|", "|")))));
  const body = h("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  return [h("div", { class: "table", tabindex: 0 }, h("table", {}, h("thead", {}, row("th", lines[at])), body)), end];
}

function paragraph(lines, at, depth) {
  const end = endOf(lines, at + 1, (line, index) => line.trim() && !readerOf(lines, index, depth));
  return [h("p", {}, inline(lines.slice(at, end).join("\n"))), end];
}

function readerOf(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [h("hr"), at + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return table;
}

function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; (at = endOf(lines, at, (line) => !line.trim())) < lines.length; ) {
    const [node, next] = (readerOf(lines, at, depth) ?? paragraph)(lines, at, depth);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
