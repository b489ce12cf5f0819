// The panels for models that read a text and give numbers: to embed, rerank, classify and label tokens.

import { callForJson } from "./api.js";
import { format, h } from "./dom.js";
import { taskPanel } from "./panel.js";

const SHOWN_DIMENSIONS = 4;

const linesOf = (field) => field.value.split("\n").filter((line) => line.trim());
const dot = (left, right) => left.reduce((sum, value, at) => sum + value * right[at], 0);
const cosine = (left, right) => dot(left, right) / Math.sqrt(dot(left, left) * dot(right, right));

/** Each row is a score up to 1, and what it is the score of. */
function scoresView(titles, rows) {
  const row = ([score, ...subject]) => h("tr", {},
    h("td", {}, subject),
    h("td", { class: "score" }, h("progress", { value: Math.max(0, score) || 0, max: 1, "aria-hidden": true }), score.toFixed(3)));
  return h("table", {}, h("thead", {}, h("tr", {}, titles.map((title) => h("th", {}, title)))), h("tbody", {}, rows.map(row)));
}

/** `show` gives the view of a reply, and then its figures. */
function encoderPanel(task, { show, ...panel }) {
  return taskPanel({
    id: task,
    accepts: (model) => model.task === task,
    async run({ path, body, signal, output }) {
      const [view, ...figures] = show(await callForJson(path, { method: "POST", body, signal }), body);
      output.append(view);
      return figures;
    },
    ...panel,
  });
}

const embed = encoderPanel("embed", {
  title: "Embed",
  verb: "Embed",
  path: "v1/embeddings",
  fields: { texts: { label: "Texts, one a line", rows: 4, value: "Why is the sky blue?\nAir scatters blue light most.\nCats purr." } },
  body: ({ texts }) => ({ input: linesOf(texts) }),
  show({ data, usage }, { input }) {
    const start = (vector) => `[${vector.slice(0, SHOWN_DIMENSIONS).map((value) => value.toFixed(3)).join(", ")}, …]`;
    const rows = data.map(({ embedding }, at) => [cosine(data[0].embedding, embedding), input[at], h("code", { class: "muted" }, start(embedding))]);
    return [scoresView(["Text and vector", "Cosine with the first"], rows), `${data[0].embedding.length} dimensions`, format.plural(usage.prompt_tokens, "token")];
  },
});

const rerank = encoderPanel("rerank", {
  title: "Rerank",
  verb: "Rank",
  path: "v1/rerank",
  fields: {
    query: { label: "Query", rows: 1, value: "Why is the sky blue?", "data-enter-sends": "" },
    documents: { label: "Documents, one a line", rows: 4, value: "Cats purr.\nAir scatters blue light most.\nThe sea is blue." },
  },
  body: ({ query, documents }) => ({ query: query.value, documents: linesOf(documents) }),
  show: ({ results }, { documents }) => [
    scoresView(["Document", "Relevance"], results.map(({ index, relevance_score }) => [relevance_score, documents[index]])),
    format.plural(results.length, "document"),
  ],
});

const classify = encoderPanel("classify", {
  title: "Classify",
  verb: "Classify",
  path: "predict",
  fields: { text: { label: "Text", rows: 4, value: "What a fine day!" } },
  body: ({ text }) => ({ inputs: text.value }),
  show: (labels) => [scoresView(["Label", "Probability"], labels.map(({ score, label }) => [score, label])), format.plural(labels.length, "label")],
});

const labelTokens = encoderPanel("token_classify", {
  title: "Label tokens",
  verb: "Label",
  path: (model) => `models/${encodeURIComponent(model)}`,
  fields: { text: { label: "Text", rows: 4, value: "The Rhine flows through Basel." } },
  body: ({ text }) => ({ inputs: text.value, parameters: { aggregation_strategy: "simple" } }),
  show: (entities) => [
    scoresView(["Words and label", "Probability"], entities.map(({ score, word, entity_group }) => [score, `${word} `, h("span", { class: "tag" }, entity_group)])),
    `${entities.length} found`,
  ],
});

export const encoders = [embed, rerank, classify, labelTokens];
