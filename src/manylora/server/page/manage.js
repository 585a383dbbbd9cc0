// Loading, replacing and unloading adapters.

import { CallError, callForJson } from "./api.js";
import { openCard } from "./compare.js";
import { $, setText } from "./dom.js";
import { showFailure, showSuccess } from "./notices.js";
import { findAdapter } from "./table.js";

const UNLOAD_TIMEOUT_SECONDS = 30; // a load has no timeout, since a download may take any time

const dialog = $("#load");
const form = $("form", dialog);
const fields = form.elements;
let pendingLoad = null; // its `name` and its AbortController, `request`
let userChosePin = false; // until then the checkbox follows the adapter that would be replaced
let refresh;

function pathOf(name) {
  if (name === "") throw new CallError("An adapter needs a name.");
  // A browser resolves these as steps in the path, however they are escaped.
  if (name === "." || name === "..") {
    throw new CallError(`A browser cannot send the name “${name}” in an address.`);
  }
  return `v1/adapters/${encodeURIComponent(name.toWellFormed())}`;
}

export async function unload(name) {
  if (!confirm(`Unload “${name}”? New requests for it will fail.`)) return;
  try {
    const options = { timeoutSeconds: UNLOAD_TIMEOUT_SECONDS };
    const { deleted } = await callForJson("DELETE", pathOf(name), options);
    const note = deleted ? "" : " It stays listed while its folder is in --lora-dir.";
    showSuccess(`Unloaded “${name}”.${note}`);
  } catch (error) {
    showFailure(`Could not unload “${name}”: ${error.message}`);
  }
  refresh();
}

async function load() {
  const name = fields.adapter.value.trim();
  const body = { source: fields.source.value.trim(), pinned: fields.pinned.checked };
  const request = new AbortController();
  pendingLoad = { name, request };
  setText($(".error", dialog), "");
  drawForm();
  try {
    await callForJson("PUT", pathOf(name), { body, signal: request.signal });
  } catch (error) {
    if (request.signal.aborted) return; // the form may already be in use for another load
    pendingLoad = null;
    setText($(".error", dialog), error.message);
    drawForm();
    return;
  }
  pendingLoad = null;
  dialog.close();
  form.reset();
  userChosePin = false;
  showSuccess(`Loaded “${name}”.`);
  openCard(name);
  refresh();
}

/** Closes the connection of a load that is under way, which makes the server drop the load. */
function cancelLoad() {
  if (!pendingLoad) return;
  pendingLoad.request.abort();
  showSuccess(`Cancelled the load of “${pendingLoad.name}”.`);
  pendingLoad = null;
  refresh();
}

/** Makes the form say what submitting it will do to an adapter that has this name already. */
function drawForm() {
  const existing = findAdapter(fields.adapter.value.trim());
  if (!userChosePin && !pendingLoad) fields.pinned.checked = Boolean(existing?.pinned);
  let note = "";
  if (existing?.pinned && !fields.pinned.checked) {
    note = "This replaces the adapter of that name, and unpins it.";
  } else if (existing) {
    note = "This replaces the adapter of that name.";
  }
  setText($(".note", dialog), note);
  const action = existing ? "Replace" : "Load";
  setText(fields.go, pendingLoad ? "Loading…" : action);
  fields.go.disabled = pendingLoad !== null;
}

/** `refreshPage` reads the server's listing again. */
export function startManaging(refreshPage) {
  refresh = refreshPage;
  form.oninput = (event) => {
    if (event.target === fields.pinned) userChosePin = true;
    drawForm();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    load();
  };
  dialog.onclose = cancelLoad; // by the Cancel button or by Escape
  $("#open-load").onclick = () => {
    setText($(".error", dialog), "");
    drawForm();
    dialog.showModal();
  };
}
