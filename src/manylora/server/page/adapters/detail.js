// The view of one adapter: its versions, its split if it is one, and whether it is shared.
// An `adapter` is the server's reply to GET /v1/adapters/NAME.

import { callToChange, confirmAndChange } from "../actions.js";
import { mayChange, mayShare } from "../caller.js";
import { $, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { rowButton } from "../rows.js";
import { addView, readForView } from "../views.js";
import { showArms } from "./arms.js";
import { openLoadForm } from "./manage.js";
import { pathOf } from "./names.js";
import { openSplitForm } from "./split_form.js";
import { showVersions } from "./versions.js";

const section = $("#adapter-view");
const buttons = $("#adapter-buttons");

async function read(name) {
  setText($("h2", section), name);
  let path;
  try {
    path = pathOf(name);
  } catch (error) {
    return setText($(".error", section), error.message);
  }
  const adapter = await readForView(path);
  if (adapter) show(adapter);
}

/** With null, it empties the view. */
function show(adapter) {
  $("#is-pinned").hidden = !adapter?.pinned;
  $("#is-shared").hidden = !adapter?.shared;
  const focused = [...buttons.children].indexOf(document.activeElement);
  buttons.replaceChildren(...(adapter && mayChange(adapter) ? buttonsFor(adapter) : []));
  buttons.children[focused]?.focus({ preventScroll: true });
  showArms(adapter);
  showVersions(adapter);
}

function buttonsFor(adapter) {
  const name = adapter.id;
  const splitText = adapter.split ? "Change split…" : "Split…";
  const result = [
    rowButton("Replace…", name, () => openLoadForm(name)),
    rowButton(splitText, name, () => openSplitForm(adapter)),
  ];
  if (mayShare(name)) {
    const text = adapter.shared ? "Stop sharing" : "Share";
    result.push(rowButton(text, name, () => setShared(name, !adapter.shared)));
  }
  return result;
}

function setShared(name, shared) {
  return confirmAndChange({
    question: shared
      ? `Share “${name}”? Every tenant can then run it, and each later version of it.`
      : `Stop sharing “${name}”? Tenants' requests for it will fail.`,
    failure: `Could not change the sharing of “${name}”`,
    async work() {
      await callToChange("PUT", pathOf(name), { shared });
      return shared ? `Every tenant can now run “${name}”.` : `“${name}” is no longer shared.`;
    },
  });
}

addView("adapter", { read, clear: () => show(null) });
onKeyChange(() => setText($("h2", section), ""));
