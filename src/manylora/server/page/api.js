// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.
// Every failure leaves this module as a `CallError`, whose message is fit to show.

import { caller } from "./caller.js";
import { askForKeys, explainUnauthorized, keyHeaders, keySignal } from "./keys.js";

const UNREACHABLE = "The server cannot be reached.";
const BROKEN_OFF = "The connection to the server broke before the answer was complete.";

export class CallError extends Error {
  /** `status` is the HTTP status, if the server refused the call. */
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

/** Ends a call that began with another key. Nothing about that call may be shown any more. */
export class KeyChanged extends CallError {}

/**
 * Resolves to the JSON of a call's reply. The options are a `body` (JSON or FormData), a `signal`
 * that cancels the call, `timeoutSeconds`, which does not count the time spent entering keys, and
 * `asksForKey: false` to make a 401 an error like any other.
 */
export function callForJson(method, path, options = {}) {
  return call(method, path, options, (response) => response.json());
}

/** Posts `body`, and yields the JSON of each server-sent event of the reply. */
export async function* callForEvents(path, body, signal) {
  const response = await call("POST", path, { body, signal }, (opened) => opened);
  try {
    for await (const line of linesOf(response)) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new CallError(event.error.message);
      yield event;
    }
  } catch (error) {
    if (error instanceof CallError) throw error;
  }
  throw new CallError(BROKEN_OFF);
}

/** Resolves to what `read` makes of the response. On a 401 it asks for the key and tries again. */
async function call(method, path, options, read) {
  const needsOwner = method === "PUT" || method === "DELETE" || path.startsWith("v1/tenants");
  const keyKind = needsOwner && caller.tenant === null ? "admin" : "api";
  const keyChanged = keySignal();
  const signal = AbortSignal.any([keyChanged, options.signal].filter(Boolean));
  while (true) {
    try {
      return await callOnce(method, path, { ...options, signal }, read);
    } catch (error) {
      if (keyChanged.aborted) throw new KeyChanged("The key was changed.");
      if (error.status !== 401 || options.asksForKey === false) throw error;
      const reason = explainUnauthorized(keyKind);
      const entered = await askForKeys(keyKind, reason);
      if (!entered && !keyChanged.aborted) throw new CallError(reason, 401);
    }
  }
}

async function callOnce(method, path, { body, signal, timeoutSeconds }, read) {
  const timeout = new AbortController();
  const timer = timeoutSeconds ? setTimeout(() => timeout.abort(), 1000 * timeoutSeconds) : null;
  const isForm = body instanceof FormData; // the browser gives that its content type
  try {
    const response = await fetch(path, {
      method,
      headers: isForm ? keyHeaders() : { ...keyHeaders(), "Content-Type": "application/json" },
      body: isForm ? body : JSON.stringify(body),
      signal: AbortSignal.any([signal, timeout.signal]),
      cache: "no-store",
    });
    if (!response.ok) throw await refusalOf(response);
    return await read(response);
  } catch (error) {
    if (error instanceof CallError) throw error;
    if (timeout.signal.aborted) {
      throw new CallError(`The server has not answered for ${timeoutSeconds} seconds.`);
    }
    if (error instanceof SyntaxError) {
      throw new CallError("The reply is not manylora's; a proxy may have answered in its place.");
    }
    throw new CallError(UNREACHABLE);
  } finally {
    clearTimeout(timer);
  }
}

/** The error for a response that is no success, in the server's words if it gave a reason. */
async function refusalOf(response) {
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message;
  // Where no route matches, the message only repeats the status, as in "404: Not Found".
  if (message && !message.startsWith(`${response.status}: `)) {
    return new CallError(message, response.status);
  }
  const fallback = `The server, or a proxy before it, refused with status ${response.status}.`;
  return new CallError(fallback, response.status);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    yield* lines;
  }
}
