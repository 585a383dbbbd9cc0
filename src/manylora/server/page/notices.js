// Messages that float at the bottom of the window, so they are seen however far the page scrolls.

import { $, setText } from "./dom.js";
import { onKeyChange } from "./keys.js";

const SUCCESS_SHOWN_MS = 8000;
let hideTimer;

/** Says why the page cannot be kept up to date, and dims its figures. No text ends that. */
export function showTrouble(text) {
  setText($("#trouble"), text);
  document.body.classList.toggle("stale", text !== "");
}

/** Reports an action that went well. The notice goes away by itself. */
export function showSuccess(text) {
  showOutcome(text, false);
  hideTimer = setTimeout(hideOutcome, SUCCESS_SHOWN_MS);
}

/** Reports an action that failed. The notice stays until it is dismissed or replaced. */
export function showFailure(text) {
  showOutcome(text, true);
}

function showOutcome(text, failed) {
  clearTimeout(hideTimer);
  setText($("#outcome span"), text);
  $("#outcome").classList.toggle("error", failed);
  $("#outcome").hidden = false;
}

function hideOutcome() {
  $("#outcome").hidden = true;
  setText($("#outcome span"), "");
}

$("#outcome button").onclick = hideOutcome;
onKeyChange(hideOutcome);
