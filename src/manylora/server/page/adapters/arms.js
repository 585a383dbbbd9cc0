// A split divides a name's traffic between arms. This shows what each arm has served, and promotes
// one to take it all. An arm without a `digest` follows its adapter's present version.

import { callToChange, confirmAndChange } from "../actions.js";
import { $, create, formatCount, formatShare } from "../dom.js";
import { fillTable, rowButton } from "../rows.js";
import { linkTo } from "../views.js";
import { bringToCompare } from "./compare.js";
import { modelName, pathOf } from "./names.js";
import { rollBack } from "./versions.js";

const part = $("#arms");

/** `adapter` is the reply to GET /v1/adapters/NAME, or null to show nothing. */
export function showArms(adapter) {
  const arms = adapter?.split ?? [];
  const totalWeight = arms.reduce((sum, arm) => sum + arm.weight, 0);
  part.hidden = arms.length === 0;
  fillTable($("table", part), arms.map((arm) => [
    titleOf(adapter, arm),
    formatShare(arm.weight / totalWeight),
    formatCount(arm.requests),
    formatCount(arm.prompt_tokens),
    formatCount(arm.completion_tokens),
    buttonsFor(adapter, arm),
  ]));
}

function titleOf(adapter, arm) {
  const model = modelName(arm.adapter, arm.digest);
  if (arm.adapter === adapter.id) return create("span", { className: "name" }, model);
  return create("a", { className: "name", href: linkTo("adapter", arm.adapter) }, model);
}

function buttonsFor(adapter, arm) {
  const isOwnVersion = arm.adapter === adapter.id;
  // The bare name of an arm that is the split's own present version would run the split again.
  const digest = arm.digest ?? (isOwnVersion ? adapter.versions[0].digest : null);
  const model = modelName(arm.adapter, digest);
  const compare = () => bringToCompare(model, adapter);
  const buttons = [rowButton("Compare", `the arm ${model}`, compare)];
  if (isOwnVersion && digest) {
    buttons.push(rowButton("Promote", model, () => rollBack(adapter, digest)));
  } else if (adapter.split.length > 1) {
    buttons.push(rowButton("Promote", model, () => keepOnly(adapter.id, arm, model)));
  }
  return buttons;
}

/** A name cannot take over another's files, so it stays a split, with that one arm. */
function keepOnly(name, arm, model) {
  return confirmAndChange({
    question: `Send all new requests for “${name}” to “${model}”? The other arms leave the split.`,
    failure: `Could not promote “${model}”`,
    async work() {
      await callToChange("PUT", pathOf(name), { split: { [arm.model]: 1 } });
      return `“${name}” now answers with “${model}”.`;
    },
  });
}
