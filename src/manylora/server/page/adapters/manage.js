// Loading, uploading, replacing and unloading adapters.

import { callToChange, confirmAndChange, refreshAfterChange } from "../actions.js";
import { callForJson } from "../api.js";
import { caller, mayChange, mayShare } from "../caller.js";
import { $, formatCount, formatSize, plural, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { showSuccess } from "../notices.js";
import { openCard } from "./compare.js";
import { pathOf } from "./names.js";
import { findAdapter } from "./table.js";
import { sortFiles, uploadBody } from "./upload.js";

const LEFT_OUT_SHOWN = 5;

const dialog = $("#load");
const form = $("form", dialog);
const fields = form.elements;
let pendingLoad = null; // its `name` and its AbortController, `request`
/** The checkboxes that the user has set. The others follow the adapter that would be replaced. */
const chosen = new Set();

export function unload(name) {
  return confirmAndChange({
    question: `Unload “${name}”? Its stored versions go too, and new requests for it will fail.`,
    failure: `Could not unload “${name}”`,
    async work() {
      const { deleted } = await callToChange("DELETE", pathOf(name));
      const note = deleted ? "" : " It stays listed while its folder is in --lora-dir.";
      return `Unloaded “${name}”.${note}`;
    },
  });
}

/** With a `name`, the form is for replacing that adapter. Otherwise it is as it was left. */
export function openLoadForm(name) {
  if (name !== undefined) {
    resetForm();
    fields.adapter.value = name;
  }
  setText($(".error", dialog), "");
  drawForm();
  dialog.showModal();
}

function isUpload() {
  return caller.tenant !== null || fields.from.value === "files";
}

function chosenFiles() {
  return [...fields.files.files, ...fields.folder.files];
}

/** The server unpins unless it is told `pinned`, but leaves `shared` as it is unless told. */
async function requestBody(name) {
  const switches = {};
  if (caller.tenant === null) switches.pinned = fields.pinned.checked;
  if (mayShare(name) && chosen.has(fields.shared)) switches.shared = fields.shared.checked;
  if (isUpload()) return uploadBody(chosenFiles(), switches);
  return { source: fields.source.value.trim(), ...switches };
}

/** A load has no timeout, since a download or an upload may take any time. */
async function load() {
  const name = fields.adapter.value.trim();
  const request = new AbortController();
  drawForm(); // the adapter may have been pinned since the form was opened
  pendingLoad = { name, request };
  setText($(".error", dialog), "");
  drawForm();
  try {
    const body = await requestBody(name);
    await callForJson("PUT", pathOf(name), { body, signal: request.signal });
  } catch (error) {
    if (request.signal.aborted) return; // the form may already be in use for another load
    pendingLoad = null;
    setText($(".error", dialog), error.message);
    drawForm();
    return;
  }
  pendingLoad = null;
  showSuccess(`${isUpload() ? "Uploaded" : "Loaded"} “${name}”.`);
  dialog.close();
  resetForm();
  openCard(name);
  refreshAfterChange();
}

/** Closes the connection of a load that is under way, which makes the server drop the load. */
function cancelLoad() {
  if (!pendingLoad) return;
  pendingLoad.request.abort();
  showSuccess(`Cancelled the load of “${pendingLoad.name}”.`);
  pendingLoad = null;
  refreshAfterChange();
}

function resetForm() {
  form.reset();
  chosen.clear();
}

function drawForm() {
  const name = fields.adapter.value.trim();
  const existing = findAdapter(name);
  for (const box of [fields.pinned, fields.shared]) {
    if (!chosen.has(box) && !pendingLoad) box.checked = Boolean(existing?.[box.name]);
  }
  fields.from.parentElement.hidden = caller.tenant !== null;
  fields.pinned.parentElement.hidden = caller.tenant !== null;
  fields.shared.parentElement.hidden = !mayShare(name);
  fields.source.parentElement.hidden = isUpload();
  fields.source.disabled = isUpload();
  $("#load-files").hidden = !isUpload();
  setText($("#load-files p"), describeFiles());
  setText($(".note", dialog), existing ? describeReplacing(existing) : "");

  const verb = isUpload() ? "Upload" : "Load";
  setText($("h2", dialog), `${verb} an adapter`);
  const action = existing && mayChange(existing) ? "Replace" : verb;
  setText(fields.go, pendingLoad ? `${verb}ing…` : action);
  fields.go.disabled = pendingLoad !== null;
}

/** What submitting the form will do to the adapter that has this name already. */
function describeReplacing(existing) {
  if (!mayChange(existing)) return "For you, this takes the place of the shared adapter of that name.";
  const effects = ["replaces the adapter of that name"];
  if (existing.split) effects.push("ends its split");
  const willBePinned = fields.pinned.checked && caller.tenant === null; // a tenant cannot pin
  if (existing.pinned && !willBePinned) {
    effects.push("unpins it");
  } else if (existing.split && !willBePinned) {
    effects.push("drops any pin"); // the listing does not say whether a split name has one
  }
  if (existing.shared && !fields.shared.checked) effects.push("stops sharing it");
  return `This ${new Intl.ListFormat("en").format(effects)}.`;
}

function describeFiles() {
  const files = chosenFiles();
  if (files.length === 0) {
    return "It needs adapter_config.json and adapter_model.safetensors. A tokenizer and a chat " +
      "template are sent too.";
  }
  const { parts, leftOut } = sortFiles(files);
  const bytes = [...parts.values()].reduce((sum, file) => sum + file.size, 0);
  const sent = `${plural(parts.size, "file")} to send, ${formatSize(bytes)}.`;
  if (leftOut.length === 0) return sent;
  const unnamed = leftOut.length - LEFT_OUT_SHOWN;
  const more = unnamed > 0 ? ` and ${formatCount(unnamed)} more` : "";
  return `${sent} Left out: ${leftOut.slice(0, LEFT_OUT_SHOWN).join(", ")}${more}.`;
}

form.oninput = ({ target }) => {
  if (target.type === "checkbox") chosen.add(target);
  if (target === fields.files) fields.folder.value = "";
  if (target === fields.folder) fields.files.value = "";
  drawForm();
};
form.onsubmit = (event) => {
  event.preventDefault();
  load();
};
dialog.onclose = cancelLoad; // by the Cancel button or by Escape
$("#open-load").onclick = () => openLoadForm();
onKeyChange(() => {
  pendingLoad?.request.abort();
  pendingLoad = null;
  dialog.close();
  resetForm();
  setText($(".error", dialog), "");
  drawForm();
});
