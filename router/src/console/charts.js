// Live charts. They come from the fleet's own counters, so any router behind a load balancer draws the same ones.

import { byId, format, h, offer, setText, update } from "./dom.js";
import { generates } from "./fleet.js";

/** The charts span the first of these that holds every poll. */
const SPANS_MS = [30_000, 60_000, 120_000];
/** Rates span this many polls, which evens out the lag of other routers' reports. */
const SMOOTHING = 3;
/** A longer silence, such as a hidden tab's, is a gap in the line. */
const GAP_MS = 8000;
const [WIDTH, HEIGHT] = [240, 64];

const ratio = (part, whole) => (whole > 0 && part != null ? part / whole : null);

/**
 * Each line reads one point from the totals of a poll. `least` is the lowest that the top of the axis goes. The figure
 * above a chart is its last point for a `gauge` or a `recent` rate, and otherwise the mean of the whole span.
 */
const CHARTS = [
  { title: "Throughput", recent: true, format: format.count, least: 10, lines: [["tokens/s", (at) => ratio(at.tokens, at.seconds)]] },
  { title: "First token", format: format.seconds, least: 0.01, lines: [["mean", (at) => ratio(at.first_token_seconds, at.first_tokens)]] },
  { title: "Between tokens", format: format.seconds, least: 0.001, lines: [["mean", (at) => ratio(at.later_token_seconds, at.later_tokens)]] },
  { title: "Queue", gauge: true, format: format.count, least: 2, lines: [["waiting", (at) => at.queued], ["running", (at) => at.running]] },
  { title: "KV cache", gauge: true, format: format.percent, least: 0.01, lines: [["in use", (at) => ratio(at.blocksUsed, at.blocks)]] },
];

/** The polls in the window, oldest first. */
let polls = [];
/** When the server last answered, while it does not. */
let staleSince = null;

const span = () => SPANS_MS.find((most) => (polls.at(-1)?.time ?? 0) - (polls[0]?.time ?? 0) <= most);

export function record(fleet) {
  const time = performance.now();
  // Counters start again when a replica changes router.
  const entries = fleet.models.flatMap((model) => model.replicas.map((it) => [`${it.id} ${it.epoch}`, { ...it, model }]));
  polls = [...polls.filter((poll) => time - poll.time < SPANS_MS.at(-1)), { time, replicas: new Map(entries) }];
  const names = [...new Set(fleet.models.map((model) => model.name))];
  offer(byId("scope"), [["", "All models"], ...names.map((name) => [name, name])]);
}

function totals(poll, before, scope) {
  const sum = { time: poll.time, seconds: (poll.time - before.time) / 1000 };
  const add = (name, value) => (sum[name] = (sum[name] ?? 0) + value);
  for (const [key, { model, traffic, ...replica }] of poll.replicas) {
    if (scope && model.name !== scope) continue;
    const earlier = before.replicas.get(key)?.traffic ?? traffic;
    const growth = (name) => Math.max(0, traffic[name] - earlier[name]);
    Object.keys(traffic).forEach((name) => add(name, growth(name)));
    add("queued", replica.queued);
    add("running", replica.running);
    // An encoder's work is what it reads.
    add("tokens", growth(generates(model) ? "generated_tokens" : "prompt_tokens"));
    if (generates(model)) {
      add("blocksUsed", replica.kv_blocks_used);
      add("blocks", replica.kv_blocks_total);
    }
  }
  return sum;
}

/** The first of 1, 2, 5, 10 and so on that is at least `value`. */
function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value * (1 - 1e-9));
}

function lineView(points, values, top, index) {
  const runs = [];
  points.forEach(({ time }, at) => {
    if (values[at] == null) return;
    if (values[at - 1] == null || time - points[at - 1].time > GAP_MS) runs.push([]);
    const x = WIDTH * (1 - (points.at(-1).time - time) / span());
    runs.at(-1).push([x.toFixed(1), (HEIGHT * (1 - values[at] / top)).toFixed(1)]);
  });
  const stroke = runs.map((run) => `M${run[0]}L${run.join(" ")}`).join("");
  const area = runs.map((run) => `M${run[0][0]},${HEIGHT}L${run.join(" ")}V${HEIGHT}Z`).join("");
  return [h("path", { class: `area series-${index}`, d: area }), h("path", { class: `line series-${index}`, d: stroke })];
}

/** The growth over every poll, leaving out the gaps. */
function spanTotals(scope) {
  const sum = {};
  const steps = polls.slice(1).map((poll, at) => totals(poll, polls[at], scope)).filter(({ seconds }) => seconds * 1000 <= GAP_MS);
  for (const step of steps) for (const [name, value] of Object.entries(step)) sum[name] = (sum[name] ?? 0) + value;
  return sum;
}

function periodOf(chart, source, hasModel) {
  if (!polls.length) return "no data yet";
  if (staleSince) return `stale, from ${format.time(staleSince)}`;
  if (!hasModel) return "no model";
  return chart.gauge ? "now" : `over the last ${Math.max(1, Math.round(source.seconds ?? 0))} s`;
}

function chartView(chart, points, whole, hasModel) {
  const series = chart.lines.map(([, read]) => points.map(read));
  const peak = Math.max(0, ...series.flat().filter(Boolean));
  const top = roundUp(Math.max(chart.least, peak));
  const source = chart.gauge || chart.recent ? points.at(-1) : whole;
  const figures = chart.lines.map(([label, read], index) => {
    const value = hasModel ? read(source) : null;
    return h("span", { class: `series-${index}` }, h("b", {}, value == null ? "–" : chart.format(value)), label);
  });
  const picture = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  return h("figure", { class: `card chart lines-${series.length}`, "data-key": chart.title },
    h("figcaption", {}, chart.title),
    h("p", {}, figures),
    h("p", { class: "period" }, periodOf(chart, source, hasModel)),
    h("small", {}, chart.format(top)),
    h("svg", { ...picture, "aria-label": `${chart.title}, with a peak of ${chart.format(peak)}` },
      [0, HEIGHT / 2, HEIGHT].map((y) => h("line", { x1: 0, x2: WIDTH, y1: y, y2: y })),
      series.flatMap((values, index) => lineView(points, values, top, index))));
}

/** `lastAnswer` is null while the server answers. */
export function draw(lastAnswer) {
  staleSince = lastAnswer;
  const scope = byId("scope").value;
  const points = polls.map((poll, at) => totals(poll, polls[Math.max(0, at - SMOOTHING)], scope));
  const inScope = [...(polls.at(-1)?.replicas.values() ?? [])].filter(({ model }) => !scope || model.name === scope);
  const onlyEncoders = inScope.length > 0 && !inScope.some(({ model }) => generates(model));
  const charts = CHARTS.filter(({ title }) => !onlyEncoders || !["KV cache", "Between tokens"].includes(title));
  // An encoder's first result is its only one.
  if (onlyEncoders) charts[1] = { ...charts[1], title: "Latency" };
  setText(byId("span"), `each chart spans ${span() / 1000} s`);
  const whole = spanTotals(scope);
  update(byId("charts"), charts.map((chart) => chartView(chart, points, whole, inScope.length > 0)));
}

byId("scope").addEventListener("change", () => draw(staleSince));
