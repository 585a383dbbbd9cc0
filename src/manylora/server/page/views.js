// Shows the one view that the address names after its "#", so that links and Back work.
// A view reads its data when it is opened or refreshed. The poll in main.js never reads for it.

import { KeyChanged, callForJson } from "./api.js";
import { caller } from "./caller.js";
import { $, setText } from "./dom.js";
import { onKeyChange } from "./keys.js";

const READ_TIMEOUT_SECONDS = 30;
const HOME = "adapters";

/** By name: `read(subject)` fills the view, and `clear()` empties it. */
const views = new Map([[HOME, { read() {}, clear() {} }]]);
let shown = { name: HOME, subject: "" };
let currentRead = null; // its AbortController

export function addView(name, view) {
  views.set(name, view);
}

export function linkTo(name, subject) {
  return `#${new URLSearchParams({ [name]: subject })}`;
}

/** Shows the view of the address. It waits for the caller to be known, who may not see them all. */
export function showView() {
  if (!caller.isKnown) return;
  const [[name, subject] = []] = new URLSearchParams(location.hash.slice(1));
  const isAllowed = views.has(name) && (name !== "tenants" || caller.isAdmin);
  switchTo(isAllowed ? { name, subject } : { name: HOME, subject: "" });
  refreshView();
}

export function refreshView() {
  views.get(shown.name).read(shown.subject);
}

/** Resolves to the reply for the open view, or to null once the view says why there is none. */
export async function readForView(path) {
  const section = $(`#${shown.name}-view`);
  currentRead?.abort();
  currentRead = new AbortController();
  const { signal } = currentRead;
  section.ariaBusy = "true";
  let reply = null;
  let trouble = "";
  try {
    reply = await callForJson("GET", path, { signal, timeoutSeconds: READ_TIMEOUT_SECONDS });
  } catch (error) {
    if (signal.aborted || error instanceof KeyChanged) return null;
    trouble = error.message;
  }
  section.ariaBusy = "false";
  setText($(".error", section), trouble);
  if (reply === null) views.get(shown.name).clear(); // old figures would pass for the new ones
  return reply;
}

function switchTo(next) {
  if (next.name === shown.name && next.subject === shown.subject) return;
  currentRead?.abort();
  views.get(shown.name).clear();
  shown = next;
  for (const error of document.querySelectorAll(".view .error")) setText(error, "");
  for (const part of document.querySelectorAll("[data-views]")) {
    part.hidden = !part.dataset.views.split(" ").includes(shown.name);
  }
  const tab = shown.name === "adapter" ? HOME : shown.name;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
  }
  document.body.style.minHeight = "";
  scrollTo(0, 0);
  $(`#${shown.name}-view h2`)?.focus({ preventScroll: true });
}

window.onhashchange = showView;
for (const button of document.querySelectorAll(".view .refresh")) button.onclick = refreshView;
onKeyChange(() => {
  // The address may name an adapter. Before the first key is accepted, it is a link to follow.
  if (shown.name !== HOME) history.replaceState(null, "", location.pathname + location.search);
  switchTo({ name: HOME, subject: "" });
});
