// Talks to the server. Addresses are relative, so that a proxy may add a prefix.

import { decode, encode, inBrowser, inTab } from "./storage.js";

// The server sends a keep-alive each second, so such a silence is a dead connection.
const SILENCE_MS = 60_000;

let key = decode(inTab.read("key") ?? inBrowser.read("key"))?.key ?? "";

export const hasKey = () => key !== "";

export function setKey(value, isRemembered = false) {
  key = value;
  for (const area of [inTab, inBrowser]) area.remove("key");
  if (key) (isRemembered ? inBrowser : inTab).write("key", encode({ key }));
}

/** `kind` is "lost", "key", "context", "busy", "unavailable" or "refused". */
export class Failure extends Error {
  constructor(kind, detail = "") {
    super(detail);
    this.kind = kind;
  }
}

const KINDS = { 401: "key", 429: "busy", 502: "lost", 503: "unavailable", 504: "lost" };

function failureOf(status, error) {
  const kind = error?.code === "context_length_exceeded" ? "context" : (KINDS[status] ?? "refused");
  return new Failure(kind, error?.message ?? `HTTP status ${status}`);
}

function lost() {
  throw new Failure("lost");
}

async function call(path, { body, signal, offered = key }) {
  // `Authorization` is left to a proxy's own password.
  const headers = { "content-type": "application/json", ...(offered && { "x-api-key": offered }) };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(lost);
  if (response.ok) return response;
  throw failureOf(response.status, (await response.json().catch(() => null))?.error);
}

const json = async (path, options) => (await call(path, options)).json().catch(lost);

/** With the key that is `offered`, or else the one that was set. */
export async function fetchModel(offered) {
  const [card] = (await json("v1/models", { offered })).data;
  return { name: card.id, context: card.max_model_len };
}

export const countTokens = async (body) => (await json("tokenize", { body })).count;

/** Gives the chunks of a reply, in the groups in which they arrive. */
export async function* streamChat(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true }, return_token_ids: true };
  const reader = (await call("v1/chat/completions", { body, signal })).body.getReader();
  const decoder = new TextDecoder();
  for (let rest = ""; ; ) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { value, done } = await reader.read().catch(lost).finally(() => clearTimeout(watchdog));
    if (done) lost();
    const lines = (rest + decoder.decode(value, { stream: true })).split("\n");
    rest = lines.pop();
    const events = lines.flatMap(eventIn);
    yield events.filter((event) => event.choices);
    const error = events.find((event) => event.error)?.error;
    if (error) throw failureOf(error.type === "server_error" ? 503 : 400, error);
    if (lines.includes("data: [DONE]")) return;
  }
}

// A failing server may leave an event broken, before the one that says why.
function eventIn(line) {
  try {
    return line.startsWith("data: {") ? [JSON.parse(line.slice("data: ".length))] : [];
  } catch {
    return [];
  }
}
