// Calls to the server, and the keys that they need. Paths are relative, for a proxy's prefix.

import { $, show } from "./dom.js";

const dialog = $("#keys");
const form = $("form", dialog);
const keys = { api: "", admin: "" };
let asking = null;

form.onsubmit = (event) => {
  event.preventDefault();
  for (const name in keys) keys[name] = form.elements[name].value.trim();
  dialog.close("entered");
};

/** Says whether keys were entered. Calls that fail together share one dialog. */
export function askForKeys(field = "api", why = "") {
  return (asking ??= new Promise((resolve) => {
    show($(".error", dialog), why);
    dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      resolve(dialog.returnValue === "entered");
    };
    dialog.showModal();
    form.elements[field].focus();
  }));
}

/** A response that succeeded. On a 401 it asks for the key and tries again. */
export async function call(method, path, body, signal) {
  const field = method === "PUT" || method === "DELETE" ? "admin" : "api";
  for (;;) {
    const key = keys[field] || keys.api || keys.admin;
    const headers = { "Content-Type": "application/json" };
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    const why = keys[field] ? "The server refused that key." : `This needs the ${field === "api" ? "API" : field} key.`;
    if (response.status === 401 && (await askForKeys(field, why))) continue;
    const message = reply?.error?.message ?? `The server answered ${response.status}.`;
    throw Object.assign(new Error(response.status === 401 ? why : message), { status: response.status });
  }
}

/** The JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The answer broke off.");
}
