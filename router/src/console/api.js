// Calls the server's public API.

const KEY = "shardfleet-api-key";

/** Web storage that a browser's settings may forbid, in which case a value lasts as long as the page. */
export function stored(storage, name) {
  let value = "";
  try { value = window[storage].getItem(name) ?? ""; } catch { /* forbidden */ }
  return {
    get: () => value,
    set(next) {
      value = next;
      try { window[storage].setItem(name, next); } catch { /* forbidden */ }
    },
  };
}

/** Forgotten when the tab closes. */
export const apiKey = stored("sessionStorage", KEY);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { method = "GET", body, key = apiKey.get(), signal } = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw new Refusal(401, "a key has only ASCII characters");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal, cache: "no-store" });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error?.message ?? `the server answered ${response.status}`);
}

/** The JSON of each server-sent event. It throws if the stream reports an error or ends early. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the reply ended");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
