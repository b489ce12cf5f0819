// Models, replicas, shards and routers, as /v1/fleet describes them.

import { byId, format, h, setText, update } from "./dom.js";

const TONES = {
  good: ["ready", "up"],
  busy: ["downloading", "loading", "starting", "restarting", "stopping", "draining"],
};

/** Only a model that generates has a KV cache, or can chat. */
export const generates = (model) => (model.task ?? "generate") === "generate";
export const isLaunching = ({ state }) => state === "downloading" || state === "loading";
/** One that is unavailable may be back in time for a request. */
export const takesRequests = ({ state, replicas }) => (state === "ready" || state === "unavailable") && replicas.length > 0;

const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "bad";
const badge = (state) => h("span", { class: `state ${tone(state)}` }, state);
const fact = (name, ...value) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
const figures = (period, ...facts) => h("div", {}, h("p", { class: "period" }, period), h("dl", {}, facts));

function bar(share, label) {
  return h("progress", { value: share, max: 1, "aria-label": label, class: share > 0.9 ? "full" : "" });
}

/** The stage of a launch, with its bytes while there is a download. */
export function launchView({ state, download }) {
  const { done_bytes: done, total_bytes: total } = download ?? {};
  const isReceiving = done < total;
  let stage = download ? "Step 2 of 3: checking the files" : "Step 1 of 3: finding and reading the files";
  if (isReceiving) stage = `Step 2 of 3: downloading, ${format.bytes(done)} of ${format.bytes(total)} (${Math.floor((100 * done) / total)}%)`;
  if (state === "loading") stage = "Step 3 of 3: loading the weights and warming up";
  return h("div", { class: "launching", "data-key": "launching" },
    h("p", {}, stage),
    isReceiving && h("progress", { value: done, max: total, "aria-label": "Progress of the download" }));
}

function shardView(replica, shard) {
  const { rank, address, memory_used_bytes: used, memory_total_bytes: total } = shard;
  // A group fails as one. The report says which rank began it.
  const culprit = /^rank (\d+) /.exec(replica.last_failure?.cause ?? "")?.[1];
  const hasFailed = replica.state !== "ready" && culprit === String(rank);
  const state = hasFailed ? "failed" : replica.state;
  const memory = used != null && `${format.bytes(used)} of ${format.bytes(total)}`;
  const details = [replica.devices[rank], !address.startsWith("unix:") && address, memory];
  return h("li", { class: "shard", "data-key": rank },
    h("div", {}, h("b", {}, `Rank ${rank}`), badge(state)),
    h("div", { class: "muted" }, details.filter(Boolean).join(" · ")));
}

function failureView({ cause, time }) {
  const when = new Date(time * 1000);
  return h("p", { class: "failure", "data-key": "failure" },
    h("b", {}, "Last failure, ", h("time", { datetime: when.toISOString() }, format.time(when))),
    h("span", {}, cause));
}

function replicaView(model, replica, showsRouter) {
  const { traffic } = replica;
  const kv = replica.kv_blocks_used / (replica.kv_blocks_total || 1);
  return h("li", { class: "replica", "data-key": replica.id },
    h("div", { class: "title" },
      h("h4", {}, "Replica ", h("code", {}, replica.id)),
      badge(replica.draining && replica.state === "ready" ? "draining" : replica.state),
      showsRouter && h("span", { class: "muted", "data-key": "router" }, replica.router ? `on router ${replica.router}` : "on no router")),
    h("div", { class: "figures" },
      figures(h("span", {}, h("span", { class: "if-live" }, "Now"), h("span", { class: "if-stale" }, "When last seen")),
        fact("Running", String(replica.running)),
        fact("Queued", String(replica.queued)),
        generates(model) && fact("KV cache", format.percent(kv), bar(kv, "KV cache in use"))),
      figures(showsRouter ? "Since its router took it on" : "Since it started",
        generates(model) && fact("Cache hits", traffic.prompt_tokens ? format.percent(traffic.cached_tokens / traffic.prompt_tokens) : "–"),
        generates(model) && fact("Preemptions", format.count(replica.preemptions)),
        replica.tokens_drafted > 0 && fact("Drafts accepted", format.percent(replica.drafts_accepted / replica.tokens_drafted)),
        fact("Restarts", String(replica.restarts)))),
    h("ul", { class: "shards" }, replica.shards.map((shard) => shardView(replica, shard))),
    replica.cause && replica.cause !== model.cause && h("p", { class: "cause", "data-key": "cause" }, replica.cause),
    replica.last_failure && failureView(replica.last_failure));
}

function modelView(model, showsRouter, canStop) {
  const verb = model.state === "failed" ? "Remove" : "Stop";
  return h("article", { class: "card model", "data-key": `${model.name} ${model.revision}` },
    h("div", { class: "title" },
      h("h3", {}, model.name),
      badge(model.state),
      model.task !== null && h("span", { class: "tag", "data-key": "task" }, model.task ?? "generate"),
      model.revision && h("code", { class: "muted", title: model.revision }, model.revision.slice(0, 7)),
      h("span", { class: "buttons", "data-key": "buttons" },
        takesRequests(model) && h("button", { "data-key": "try", "data-try": model.name, "aria-label": `Try ${model.name}` }, "Try"),
        canStop && h("button", { "data-key": "stop", "data-stop": model.name, "aria-label": `${verb} ${model.name}` }, verb))),
    isLaunching(model) ? launchView(model) : model.cause && h("p", { class: "cause" }, model.cause),
    h("ul", {}, model.replicas.map((replica) => replicaView(model, replica, showsRouter))));
}

function clusterView({ routers, redis, refused }) {
  const row = (name, state, cause) => h("li", { class: "title" }, name, badge(state), cause && h("span", { class: "muted" }, cause));
  return h("article", { class: "card cluster", "data-key": "cluster" },
    h("h3", {}, "Cluster"),
    h("ul", {},
      routers.map(({ id, state, cause }) => row(h("span", {}, "Router ", h("code", {}, id)), state, cause)),
      row(h("span", {}, "Redis"), redis),
      refused.map(({ name, cause }) => row(h("span", {}, name), "refused", cause))));
}

const neverServed = ({ state, task }) => state === "failed" && task === null;

/** A model that is being launched or stopped takes nothing from the others, so it does not count. */
function healthOf({ models, routers, redis }) {
  const isReady = (part) => part.state === "ready";
  if (!isReady(routers[0])) return ["Not serving", "bad"];
  if (!models.some(isReady)) return models.some(isLaunching) ? ["Starting", "busy"] : ["Not serving", "bad"];
  const serving = models.filter((model) => !isLaunching(model) && !neverServed(model) && model.state !== "stopping");
  const parts = [...serving, ...serving.flatMap((model) => model.replicas), ...routers];
  return parts.every(isReady) && redis !== "down" ? ["Healthy", "good"] : ["Degraded", "busy"];
}

export function showHealth(text, toneName) {
  setText(byId("health"), text);
  byId("health").className = `state ${toneName}`;
}

export function showFleet(fleet) {
  const { models, routers, redis } = fleet;
  const replicas = models.flatMap((model) => model.replicas);
  const cards = models.map((model) => modelView(model, routers.length > 1, fleet.launching === "on"));
  if (!models.length) cards.push(h("p", { class: "card empty" }, "No model is being served."));
  update(byId("models"), redis ? [...cards, clusterView(fleet)] : cards);

  const shards = replicas.reduce((sum, replica) => sum + replica.shards.length, 0);
  const [launching, failed] = [models.filter(isLaunching).length, models.filter(neverServed).length];
  const counts = { model: models.length - launching - failed, replica: replicas.length, shard: shards, router: routers.length };
  const parts = Object.entries(counts).map(([noun, count]) => format.plural(count, noun));
  setText(byId("summary"), [...parts, launching && `${launching} launching`, failed && `${failed} failed to launch`].filter(Boolean).join(" · "));
  showHealth(...healthOf(fleet));
}
