// Starts the page's parts, and keeps them up to date by polling the server.

import { callForJson } from "./api.js";
import { startComparing } from "./compare.js";
import { $, formatSize, ignoreStrayDoubleClicks, setText } from "./dom.js";
import { askForKeys } from "./keys.js";
import { startManaging, unload } from "./manage.js";
import { showTrouble } from "./notices.js";
import { drawTable, findAdapter, showAdapters, startTable } from "./table.js";

const POLL_INTERVAL_MS = 3000;
const POLL_TIMEOUT_SECONDS = 10;

let pollTimer;
let currentPoll = null; // its AbortController
let deviceKnown = false;

function showPool(pool) {
  setText($("#pool-bytes"), formatSize(pool.bytes));
  for (const part of ["adapters", "kv", "cached", "free"]) {
    const segment = $(`#pool i.${part}`);
    segment.style.flexGrow = (100 * pool[part]) / pool.bytes;
    segment.hidden = !pool[part];
    setText($(`#pool .${part} dd`), formatSize(pool[part]));
  }
}

/** `info` is the reply to GET /server_info. */
function showDevice(info) {
  const kind = info.device.startsWith("cuda") ? "GPU" : info.device.toUpperCase();
  const nameAddsNothing = info.device_name.toUpperCase() === kind;
  setText($("#device"), nameAddsNothing ? kind : `${kind}: ${info.device_name}`);
  setText($("#device-warning"), info.device_warning ?? "");
}

/** Reads the server's state and shows it, in place of any poll that is under way or planned. */
async function refresh() {
  clearTimeout(pollTimer);
  currentPoll?.abort();
  currentPoll = new AbortController();
  const { signal } = currentPoll;
  const options = { signal, timeoutSeconds: POLL_TIMEOUT_SECONDS };
  let intervalMs = POLL_INTERVAL_MS;
  try {
    const listing = await callForJson("GET", "v1/adapters", options);
    setText($("#base"), listing.base.id);
    showPool(listing.pool);
    showAdapters(listing.data);
    intervalMs += listing.data.length; // a long list costs the server more
    if (!deviceKnown) showDevice(await callForJson("GET", "server_info", options));
    deviceKnown = true;
    showTrouble("");
  } catch (error) {
    if (signal.aborted) return;
    deviceKnown = false; // the server may come back on another device
    if (error.status === 401) {
      showTrouble(error.message);
      return; // the user declined to enter a key, and another poll would ask again
    }
    showTrouble(`${error.message} Trying again…`);
  }
  if (!signal.aborted) pollTimer = setTimeout(refreshIfVisible, intervalMs);
}

function refreshIfVisible() {
  if (!document.hidden) refresh();
}

for (const button of document.querySelectorAll("dialog .close")) {
  button.onclick = () => button.closest("dialog").close();
}
$("#open-keys").onclick = async () => {
  if (await askForKeys()) refresh();
};
document.onvisibilitychange = refreshIfVisible;
ignoreStrayDoubleClicks();
startComparing(refresh, drawTable, findAdapter);
startTable(unload);
startManaging(refresh);
refresh();
