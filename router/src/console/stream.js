// Reads server-sent events, and resumes a stream whose connection breaks.

import { Unreachable, call } from "./api.js";
import { apiKey } from "./keys.js";

/** The server sends a comment every 5 s, so a connection that is silent for this long is dead. */
const SILENCE_MS = 30_000;
/** Before each try to resume, until an event comes. They add up to about a minute. */
const PAUSES_MS = [100, 200, 400, 800, ...Array(30).fill(2000)];
/** With 429, since the broken request may still count against the key's limit. */
const RETRIED = [429, 502, 503, 504];
const BROKEN = "The connection to the server broke before the reply ended.";

/** Each whole event, as its `data` and `id`. It throws at the end of the body, which a caller that is done never reaches. */
async function* sentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const close = () => reader.cancel().catch(() => {});
  let [rest, data, id] = ["", [], undefined];
  try {
    for (;;) {
      const watchdog = setTimeout(close, SILENCE_MS);
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      clearTimeout(watchdog);
      if (done) throw new Unreachable(BROKEN);
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines.map((each) => each.replace(/\r$/, ""))) {
        if (line.startsWith("data:")) data.push(line.slice(5).trim());
        else if (line.startsWith("id:")) id = line.slice(3).trim();
        else if (!line) {
          if (data.length) yield { data: data.join("\n"), id };
          [data, id] = [[], undefined];
        }
      }
    }
  } finally {
    close();
  }
}

function parse(data) {
  const event = JSON.parse(data);
  if (event.error) throw new Error(event.error.message);
  return event;
}

/** The JSON of each event of the reply to `body`. It throws if the stream reports an error or ends early. */
export async function* events(path, body, signal) {
  for await (const { data } of sentEvents(await call(path, { method: "POST", body, signal }))) {
    if (data === "[DONE]") return;
    yield parse(data);
  }
}

function pause(ms, signal) {
  const over = AbortSignal.any([signal, AbortSignal.timeout(ms)]);
  return new Promise((resume) => over.addEventListener("abort", resume));
}

/** As `events`, but it asks for the rest when the connection breaks, and tells `onBreak` each time. */
export async function* resumableEvents(path, body, signal, onBreak) {
  const request = { method: "POST", body, key: apiKey.get(), signal };
  let [hasBegun, canResume, lastId, tries] = [false, true, undefined, 0];
  for (;;) {
    try {
      const headers = { "x-shardfleet-resumable": "true", ...(lastId && { "Last-Event-ID": lastId }) };
      const response = await call(path, { ...request, headers });
      hasBegun = true;
      for await (const { data, id } of sentEvents(response)) {
        if (data === "[DONE]") return;
        yield parse(data);
        // An older router gives no ids, and would send everything again.
        [canResume, lastId, tries] = [Boolean(id), id, 0];
      }
    } catch (error) {
      const mayPass = error instanceof Unreachable || RETRIED.includes(error.status);
      if (signal.aborted || !hasBegun || !canResume || !mayPass) throw error;
      if (tries === PAUSES_MS.length) throw new Unreachable(`${BROKEN} It could not be resumed.`);
    }
    onBreak();
    await pause(PAUSES_MS[tries++], signal);
  }
}
