// Multi-turn chat from several users, for k6: k6 run -e URL=http://127.0.0.1:3000 loadtest/k6/chat.js
// Also read: API_KEY, MODEL, USERS, CONVERSATIONS (how many), MAX_TOKENS, and FILE (ShareGPT-shaped, as a full path).
import { check } from "k6";
import { SharedArray } from "k6/data";
import execution from "k6/execution";
import http from "k6/http";
import { Counter, Trend } from "k6/metrics";

const url = `${__ENV.URL || "http://127.0.0.1:3000"}/v1/chat/completions`;
const headers = { "Content-Type": "application/json" };
if (__ENV.API_KEY) headers.Authorization = `Bearer ${__ENV.API_KEY}`;

const scripts = new SharedArray("questions", () =>
  JSON.parse(open(__ENV.FILE || "../conversations.json")).map(({ conversations }) =>
    conversations.filter(({ from }) => from === "human").map(({ value }) => value),
  ),
);

const outputTokens = new Counter("output_tokens");
const timePerToken = new Trend("time_per_output_token", true);

export const options = {
  vus: Number(__ENV.USERS || 16),
  iterations: Number(__ENV.CONVERSATIONS || 64),
  thresholds: { checks: ["rate==1"], http_req_failed: ["rate==0"] },
};

export default function () {
  const messages = [];
  for (const content of scripts[execution.scenario.iterationInTest % scripts.length]) {
    messages.push({ role: "user", content });
    const body = { model: __ENV.MODEL, messages, max_tokens: Number(__ENV.MAX_TOKENS || 64) };
    const reply = http.post(url, JSON.stringify(body), { headers, timeout: "600s" });
    if (!check(reply, { "it is answered": ({ status }) => status === 200 })) return;
    const { choices, usage } = reply.json();
    outputTokens.add(usage.completion_tokens);
    timePerToken.add(reply.timings.duration / Math.max(usage.completion_tokens, 1));
    messages.push({ role: "assistant", content: choices[0].message.content || "" });
  }
}
