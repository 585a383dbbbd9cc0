// The API key and the admin key, and the dialog that asks for them. They are kept in memory only.

import { $, setText } from "./dom.js";

const dialog = $("#keys");
const form = $("form", dialog);
const keys = { api: "", admin: "" };
let pendingAnswer = null; // while the dialog is open

form.onsubmit = (event) => {
  event.preventDefault();
  keys.api = form.elements.api.value.trim();
  keys.admin = form.elements.admin.value.trim();
  dialog.close("entered");
};

/** Resolves to whether keys were entered. Calls that fail together share one dialog. */
export function askForKeys(kind = "api", reason = "") {
  pendingAnswer ??= new Promise((resolve) => {
    setText($(".error", dialog), reason);
    dialog.returnValue = "";
    dialog.onclose = () => {
      pendingAnswer = null;
      resolve(dialog.returnValue === "entered");
    };
    dialog.showModal();
    form.elements[kind].focus();
  });
  return pendingAnswer;
}

/** The headers that carry the key of this kind, or else whichever key was entered. */
export function keyHeaders(kind) {
  const key = keys[kind] || keys.api || keys.admin;
  if (!key) return {};
  // `fetch` sends each character of a header as one byte, and the server expects UTF-8.
  const bytes = new TextEncoder().encode(key);
  return { Authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}

/** What to tell the user when a call that needs this kind of key got a 401. */
export function explainUnauthorized(kind) {
  if (keys[kind]) return "The server refused that key.";
  return kind === "api" ? "This needs the API key." : "This needs the admin key.";
}
