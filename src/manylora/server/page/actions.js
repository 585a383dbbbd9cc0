// Runs the changes that buttons and dialogs ask for: once however often they are clicked, with a
// timeout, and with an outcome that the user sees.

import { KeyChanged, callForJson } from "./api.js";
import { $, setText } from "./dom.js";
import { showFailure, showSuccess } from "./notices.js";

const CHANGE_TIMEOUT_SECONDS = 30;
let onChanged;

/** `refresh` reads again what the page shows. */
export function startActions(refresh) {
  onChanged = refresh;
}

export function refreshAfterChange() {
  onChanged();
}

/** Makes a call that needs no download or upload, and resolves to its reply. */
export function callToChange(method, path, body) {
  return callForJson(method, path, { body, timeoutSeconds: CHANGE_TIMEOUT_SECONDS });
}

/**
 * Asks the `question` and then runs `work`, which resolves to the words for its success.
 * `failure` starts the words for its failure, as in "Could not delete it".
 */
export async function confirmAndChange({ question, failure, work }) {
  if (!confirm(question)) return;
  try {
    showSuccess(await work());
  } catch (error) {
    if (error instanceof KeyChanged) return;
    showFailure(`${failure}: ${error.message}`);
  }
  onChanged(); // after a failure too, since a change that timed out may have been made
}

/** Runs `work` when a dialog's form is sent. It resolves to the words for its success. */
export function onSubmit(dialog, work) {
  const button = $("button.primary", dialog);
  let closings = 0;
  dialog.addEventListener("close", () => {
    closings += 1;
    button.ariaDisabled = null;
    setText($(".error", dialog), "");
  });
  $("form", dialog).onsubmit = async (event) => {
    event.preventDefault();
    if (button.ariaDisabled) return;
    // Once the dialog has been closed, it may be open again for something else.
    const closingsBefore = closings;
    const isStillOpen = () => closings === closingsBefore;
    button.ariaDisabled = "true"; // unlike `disabled`, this keeps the keyboard's focus
    setText($(".error", dialog), "");
    try {
      showSuccess(await work());
      if (isStillOpen()) dialog.close();
      onChanged();
    } catch (error) {
      if (error instanceof KeyChanged) return;
      if (!isStillOpen()) return showFailure(error.message);
      setText($(".error", dialog), error.message);
      button.ariaDisabled = null;
    }
  };
}
