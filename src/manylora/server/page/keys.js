// The API key and the admin key, and the dialog that asks for them. They are kept in memory only.
//
// Every call carries the same key: the admin's if there is one. A tenant's "sql" is another adapter
// than the admin's "sql", so listing with one key and changing with another would hit the wrong one.

import { caller } from "./caller.js";
import { $, setText } from "./dom.js";

const TENANT_KEY_PREFIX = "mlt_";

const dialog = $("#keys");
const form = $("form", dialog);
const fields = form.elements;
const changeListeners = [];
let keys = { api: "", admin: "" };
let keyLifetime = new AbortController();
let pendingAnswer = null; // while the dialog is open
let onEntered;

/** `forget` must take all that its module got with the former key off the screen. */
export function onKeyChange(forget) {
  changeListeners.push(forget);
}

/** Is aborted when the key changes, so that no reply for the former key arrives after that. */
export function keySignal() {
  return keyLifetime.signal;
}

export function hasKey() {
  return keyOf(keys) !== "";
}

export function keyHeaders() {
  if (!hasKey()) return {};
  // `fetch` sends each character of a header as one byte, and the server expects UTF-8.
  const bytes = new TextEncoder().encode(keyOf(keys));
  return { Authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}

/** What to tell the user when a call that needs this kind of key got a 401. */
export function explainUnauthorized(kind) {
  if (keys.admin || keys[kind]) return "The server refused that key.";
  return kind === "api" ? "This needs the API key." : "This needs the admin key.";
}

/** Resolves to whether keys were entered. Calls that fail together share one dialog. */
export function askForKeys(kind = "api", reason = "") {
  pendingAnswer ??= new Promise((resolve) => {
    setText($(".error", dialog), reason);
    fields.api.value = keys.api;
    fields.admin.value = keys.admin;
    fields.forget.hidden = !hasKey();
    dialog.returnValue = "";
    dialog.onclose = () => {
      pendingAnswer = null;
      const entered = dialog.returnValue === "entered";
      const gaveUpOnAdminKey = reason !== "" && keys.admin !== "" && keys.api !== "";
      if (entered) useKeys({ api: fields.api.value.trim(), admin: fields.admin.value.trim() });
      else if (gaveUpOnAdminKey) useKeys({ api: keys.api, admin: "" });
      resolve(entered);
    };
    dialog.showModal();
    fields[keys.admin ? "admin" : kind].focus();
  });
  return pendingAnswer;
}

function keyOf({ api, admin }) {
  return admin || api;
}

function useKeys(next) {
  // Someone who was asked for the admin key in the middle of a change carries on with that change.
  // That is safe only while no tenant is involved, since the names then keep their meaning.
  const involvesTenant = caller.tenant !== null || keyOf(next).startsWith(TENANT_KEY_PREFIX);
  const onlyTriesAdminKey = next.api === keys.api && !caller.isAdmin && !involvesTenant;
  const isChange = keyOf(next) !== keyOf(keys) && !onlyTriesAdminKey;
  keys = next;
  if (isChange) {
    keyLifetime.abort();
    keyLifetime = new AbortController();
    for (const forget of changeListeners) forget();
  }
  onEntered();
}

/** `entered` is called whenever keys were entered, after all `onKeyChange` listeners. */
export function startKeys(entered) {
  onEntered = entered;
  $("#open-keys").onclick = () => askForKeys();
  form.onsubmit = (event) => {
    event.preventDefault();
    dialog.close("entered");
  };
  fields.api.oninput = () => {
    if (fields.admin.value === keys.admin) fields.admin.value = ""; // or it would still be used
  };
  fields.forget.onclick = () => {
    form.reset();
    dialog.close("entered");
  };
}
