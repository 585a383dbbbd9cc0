// The dialog that creates or changes a split: a name that divides its traffic between arms.
// An arm is an adapter, optionally the `digest` of one of its versions, and a `weight`.

import { callToChange, onSubmit } from "../actions.js";
import { CallError, KeyChanged, callForJson } from "../api.js";
import { mayChange } from "../caller.js";
import { $, cloneTemplate, formatShare, formatTime, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { linkTo } from "../views.js";
import { pathOf, shortDigest } from "./names.js";
import { findAdapter, listAdapters } from "./table.js";

const MAX_ARMS = 16;
const MAX_SUGGESTIONS = 50;
const READ_TIMEOUT_SECONDS = 30;

const dialog = $("#split");
const form = $("form", dialog);
const fields = form.elements;
const armList = $("#split-arms");
/** By adapter: a promise of its versions. They are read once while the dialog is open. */
const versionsByName = new Map();

/** `adapter` is the reply to GET /v1/adapters/NAME, or undefined for a new name. */
export function openSplitForm(adapter) {
  clear();
  if (adapter) {
    fields.splitName.value = adapter.id;
    versionsByName.set(adapter.id, Promise.resolve(adapter.versions));
  }
  for (const arm of adapter?.split ?? firstArms(adapter)) addArm(arm);
  drawForm();
  dialog.showModal();
}

/** A canary: most traffic for the former version if there is one, and a tenth for the present. */
function firstArms(adapter) {
  const [present, former] = adapter?.versions ?? [];
  if (former?.digest && present.digest) {
    return [
      { adapter: adapter.id, digest: former.digest, weight: 90 },
      { adapter: adapter.id, digest: present.digest, weight: 10 },
    ];
  }
  // A name without a stored version cannot be its own arm, so the split needs another name.
  if (adapter && !present) fields.splitName.value = "";
  return [{ adapter: adapter?.id ?? "", weight: 90 }, { adapter: "", weight: 10 }];
}

function addArm({ adapter, digest, weight }) {
  const row = cloneTemplate("#split-arm");
  const nameField = $(".arm-adapter", row);
  nameField.value = adapter;
  nameField.onfocus = () => suggest(nameField.value);
  nameField.oninput = () => {
    suggest(nameField.value);
    offerVersions(row);
  };
  $(".arm-weight", row).value = weight;
  $("button", row).onclick = () => {
    row.remove();
    drawForm();
    fields.addArm.focus();
  };
  armList.append(row);
  offerVersions(row, digest);
  return row;
}

function suggest(typed) {
  const wanted = typed.trim().toLowerCase();
  const names = listAdapters()
    .filter((each) => mayChange(each) && each.id.toLowerCase().includes(wanted))
    .slice(0, MAX_SUGGESTIONS);
  $("datalist", dialog).replaceChildren(...names.map(({ id }) => new Option(id)));
}

/** Lists the versions of the row's adapter. `digest` stays chosen even if they cannot be read. */
async function offerVersions(row, digest) {
  const name = readArm(row).adapter;
  const select = $("select", row);
  select.replaceChildren(new Option("Whichever is present", ""));
  if (digest) select.add(new Option(shortDigest(digest), digest, true, true));
  if (!findAdapter(name)) return;
  const placeholder = select.options[0];
  try {
    const versions = await versionsOf(name);
    if (!placeholder.isConnected) return; // the row has another adapter by now, or is gone
    for (const version of versions.filter((each) => each.digest)) {
      const isListed = version.digest === digest;
      const option = isListed ? select.options[1] : new Option("", version.digest);
      const age = version.present ? "present now" : formatTime(version.created);
      option.text = `${shortDigest(version.digest)} · ${age}`;
      if (!isListed) select.add(option);
    }
  } catch (error) {
    versionsByName.delete(name);
    if (error instanceof KeyChanged || !placeholder.isConnected) return;
    setText($(".error", dialog), `Could not read the versions of “${name}”: ${error.message}`);
  }
}

function versionsOf(name) {
  if (!versionsByName.has(name)) {
    const reply = callForJson("GET", pathOf(name), { timeoutSeconds: READ_TIMEOUT_SECONDS });
    versionsByName.set(name, reply.then((adapter) => adapter.versions));
  }
  return versionsByName.get(name);
}

function readArm(row) {
  return {
    adapter: $(".arm-adapter", row).value.trim(),
    digest: $("select", row).value,
    weight: Number($(".arm-weight", row).value),
  };
}

function drawForm() {
  const rows = [...armList.children];
  const totalWeight = rows.reduce((sum, row) => sum + readArm(row).weight, 0);
  for (const row of rows) {
    const share = readArm(row).weight / totalWeight;
    setText($("output", row), share >= 0 ? formatShare(share) : "");
    $("button", row).disabled = rows.length === 1;
  }
  fields.addArm.disabled = rows.length >= MAX_ARMS;
  const existing = findAdapter(fields.splitName.value.trim());
  let note = "";
  if (existing?.split) note = "This replaces the arms that this name has now.";
  else if (existing) note = "Requests for the adapter of that name will go to these arms.";
  setText($(".note", dialog), note);
}

async function save() {
  const name = fields.splitName.value.trim();
  const weights = new Map();
  for (const { adapter, digest, weight } of [...armList.children].map(readArm)) {
    const model = digest ? `${adapter}@${digest}` : adapter;
    if (weights.has(model)) throw new CallError(`Two arms are the same version of “${adapter}”.`);
    weights.set(model, weight);
  }
  await callToChange("PUT", pathOf(name), { split: Object.fromEntries(weights) });
  if (dialog.open) location.hash = linkTo("adapter", name);
  return `Saved the split “${name}”.`;
}

function clear() {
  form.reset();
  versionsByName.clear();
  armList.replaceChildren();
  $("datalist", dialog).replaceChildren();
}

form.oninput = drawForm;
fields.addArm.onclick = () => {
  const row = addArm({ adapter: "", weight: 10 });
  drawForm();
  $("input", row).focus();
};
onSubmit(dialog, save);
$("#open-split").onclick = () => openSplitForm();
onKeyChange(() => {
  dialog.close();
  clear();
});
