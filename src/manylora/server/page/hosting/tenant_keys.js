// The dialog with one tenant's keys: make one, copy it, or revoke one.
// The server keeps only a key's hash, so a new key is shown until the dialog closes and never again.

import { callToChange, refreshAfterChange } from "../actions.js";
import { KeyChanged } from "../api.js";
import { $, create, formatTime, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { showFailure } from "../notices.js";
import { fillTable, rowButton } from "../rows.js";
import { tenantPath } from "./tenant_form.js";

const dialog = $("#tenant-keys");
const secret = $("#key-text");
let shown = null; // the tenant's `id`, its `keys`, and the `newKey` that was just made

/** `tenant` is an item of GET /v1/tenants. */
export function openTenantKeys(tenant) {
  shown = { id: tenant.id, keys: tenant.keys, newKey: null };
  $("#make-key").replaceChildren(rowButton("Make a key", `for ${tenant.id}`, makeKey, "primary"));
  draw();
  dialog.showModal();
}

function draw() {
  const keys = shown?.keys ?? [];
  setText($("h2 .name", dialog), shown?.id ?? "");
  fillTable($("table", dialog), keys.map((key) => [
    create("span", { className: "name" }, key.id),
    formatTime(key.created),
    rowButton("Revoke", key.id, () => revoke(key.id), "danger"),
  ]));
  $("table", dialog).hidden = keys.length === 0;
  $(".hint", dialog).hidden = keys.length > 0;
  $("#new-key").hidden = !shown?.newKey;
  setText($("#new-key .name"), shown?.newKey?.id ?? "");
  setText(secret, shown?.newKey?.key ?? "");
  setText($("#copied"), "");
}

/** Makes a call about the open tenant's keys. Resolves to null unless its reply is still wanted. */
async function change(method, path) {
  const asking = shown;
  setText($(".error", dialog), "");
  try {
    const reply = await callToChange(method, `${tenantPath(asking.id)}/${path}`);
    refreshAfterChange();
    if (shown === asking) return reply;
    if (reply.key) showFailure(`The dialog was closed before ${reply.id} could be shown. Revoke it.`);
  } catch (error) {
    if (error instanceof KeyChanged) return null;
    if (shown === asking) setText($(".error", dialog), error.message);
    else showFailure(`Could not change the keys of “${asking.id}”: ${error.message}`);
  }
  return null;
}

async function makeKey() {
  const made = await change("POST", "keys");
  if (!made) return;
  shown.keys = [...shown.keys, { id: made.id, created: made.created }];
  shown.newKey = made;
  draw();
  $("#copy").focus();
}

async function revoke(keyId) {
  if (!confirm(`Revoke ${keyId} of “${shown.id}”? Calls with that key will fail at once.`)) return;
  if (!(await change("DELETE", `keys/${encodeURIComponent(keyId)}`))) return;
  shown.keys = shown.keys.filter((key) => key.id !== keyId);
  if (shown.newKey?.id === keyId) shown.newKey = null;
  draw();
}

async function copy() {
  try {
    await navigator.clipboard.writeText(secret.textContent);
    setText($("#copied"), "Copied.");
  } catch {
    // Browsers give a page the clipboard only over HTTPS or on localhost.
    getSelection().selectAllChildren(secret);
    setText($("#copied"), "The browser does not let this page copy. The key is selected: copy it.");
  }
}

function clear() {
  shown = null;
  $("#make-key").replaceChildren();
  setText($(".error", dialog), "");
  draw();
}

$("#copy").onclick = copy;
dialog.onclose = () => {
  if (!dialog.open) clear(); // the event comes late, when the next tenant's keys may be open
};
onKeyChange(() => {
  dialog.close();
  clear();
});
