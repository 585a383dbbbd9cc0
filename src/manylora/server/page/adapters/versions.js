// An adapter's stored versions: run one, roll back to it, or delete it.
// The `present` version is the one that answers for the name, unless the name is split.

import { callToChange, confirmAndChange } from "../actions.js";
import { CallError } from "../api.js";
import { mayChange } from "../caller.js";
import { $, create, formatCount, formatSize, formatTime, setText, tag } from "../dom.js";
import { fillTable, rowButton } from "../rows.js";
import { bringToCompare, closeCard } from "./compare.js";
import { describeSource, modelName, pathOf, shortDigest } from "./names.js";
import { findAdapter } from "./table.js";

const part = $("#versions");

/** `adapter` is the reply to GET /v1/adapters/NAME, or null to show nothing. */
export function showVersions(adapter) {
  const versions = adapter?.versions ?? [];
  part.hidden = adapter === null || (versions.length === 0 && Boolean(adapter.split));
  fillTable($("table", part), versions.map((version) => cellsOf(adapter, version)));
  $("table", part).hidden = versions.length === 0;
  setText($("p", part), adapter ? hintFor(adapter) : "");
}

/** Makes a version the present one, which also ends the name's split. */
export function rollBack(adapter, digest) {
  const name = adapter.id;
  const ending = adapter.split ? " This ends its split." : "";
  return confirmAndChange({
    question: `Send all new requests for “${name}” to version ${shortDigest(digest)}?${ending}`,
    failure: `Could not change the version of “${name}”`,
    async work() {
      await callToChange("PUT", pathOf(name), { version: digest });
      return `“${name}” now answers with version ${shortDigest(digest)}.`;
    },
  });
}

function hintFor(adapter) {
  if (!mayChange(adapter)) return "The admin shares this adapter. You can run it, but not change it.";
  if (adapter.versions.length === 0) {
    return "None is stored, as this adapter comes from --lora or --lora-dir. Replace it to store one.";
  }
  return "A replace keeps the latest versions of which the server has a copy, such as uploads.";
}

function cellsOf(adapter, version) {
  const digest = version.digest
    ? create("span", { className: "name", title: version.digest }, shortDigest(version.digest))
    : "Not read yet";
  return [
    version.present ? [digest, " ", tag("Present")] : digest,
    formatTime(version.created),
    describeSource(version.source),
    formatCount(version.rank),
    version.bytes ? formatSize(version.bytes) : "No copy",
    version.digest ? buttonsFor(adapter, version) : [],
  ];
}

function buttonsFor(adapter, { digest, present }) {
  const model = modelName(adapter.id, digest);
  const buttons = [rowButton("Compare", model, () => bringToCompare(model, adapter))];
  if (!mayChange(adapter)) return buttons;
  if (!present) {
    buttons.push(rowButton("Roll back", `to ${model}`, () => rollBack(adapter, digest)));
    buttons.push(rowButton("Delete", model, () => deleteVersion(adapter.id, digest), "danger"));
  } else if (adapter.split) {
    buttons.push(rowButton("End split", `with ${model}`, () => rollBack(adapter, digest)));
  }
  return buttons;
}

function deleteVersion(name, digest) {
  const model = modelName(name, digest);
  return confirmAndChange({
    question: `Delete version ${shortDigest(digest)} of “${name}”? This cannot be undone.`,
    failure: `Could not delete “${model}”`,
    async work() {
      const inFull = `${name}@${digest}`;
      if (findAdapter(inFull)) {
        throw new CallError("An adapter has this very name, and would be deleted in its place.");
      }
      await callToChange("DELETE", pathOf(inFull));
      closeCard(model);
      return `Deleted “${model}”.`;
    },
  });
}
