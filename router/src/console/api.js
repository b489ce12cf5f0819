// Calls the server's public API.

import { apiKey } from "./keys.js";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** In place of the browser's own words, which name no cause. */
export class Unreachable extends Error {
  constructor(message = "The server cannot be reached. Check that it is running, and try again.") {
    super(message);
  }
}

/** Gives the response, whatever its status. A `body` is JSON, as a value or as text. */
export async function send(path, { method = "GET", body, headers, key = apiKey.get(), signal } = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw new Refusal(401, "A key has only ASCII characters.");
  const all = { ...(body && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }), ...headers };
  const text = typeof body === "object" ? JSON.stringify(body) : body;
  try {
    return await fetch(path, { method, headers: all, body: text, signal, cache: "no-store" });
  } catch {
    throw new Unreachable();
  }
}

/** Gives the response if it is a success. */
export async function call(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  // OpenAI's errors are objects and TGI's are texts. A proxy's are not JSON.
  const unexplained = response.status > 501 ? "The server cannot be reached through its proxy" : "The server refused the request";
  throw new Refusal(response.status, error?.message ?? error ?? `${unexplained} (status ${response.status}).`);
}

export async function callForJson(path, options) {
  const response = await call(path, options);
  return response.json().catch(() => Promise.reject(new Unreachable("The reply broke off, or was not JSON. Try again.")));
}
