// Starts the page's parts, and keeps them up to date by polling the server.

import { startActions } from "./actions.js";
import { startComparing } from "./adapters/compare.js";
import "./adapters/detail.js";
import { unload } from "./adapters/manage.js";
import { drawTable, findAdapter, showAdapters, startTable } from "./adapters/table.js";
import { callForJson } from "./api.js";
import { caller, forgetCaller } from "./caller.js";
import { $, formatSize, ignoreStrayDoubleClicks, setText } from "./dom.js";
import { showOwnLimits } from "./hosting/limits.js";
import "./hosting/tenants.js";
import "./hosting/usage.js";
import { hasKey, onKeyChange, startKeys } from "./keys.js";
import { showTrouble } from "./notices.js";
import { refreshView, showView } from "./views.js";

const POLL_INTERVAL_MS = 3000;
const POLL_TIMEOUT_SECONDS = 10;

let pollTimer;
let currentPoll = null; // its AbortController
let deviceKnown = false;

/** A tenant is not told about the pool, which is then null. */
function showPool(pool) {
  $("#pool").hidden = pool === null;
  setText($("#pool-bytes"), formatSize(pool?.bytes));
  for (const part of ["adapters", "kv", "cached", "free"]) {
    const segment = $(`#pool i.${part}`);
    segment.style.flexGrow = pool ? (100 * pool[part]) / pool.bytes : 0;
    segment.hidden = !pool?.[part];
    setText($(`#pool .${part} dd`), formatSize(pool?.[part]));
  }
}

/** `info` is the reply to GET /server_info. */
function showDevice(info) {
  const kind = info.device.startsWith("cuda") ? "GPU" : info.device.toUpperCase();
  const nameAddsNothing = info.device_name.toUpperCase() === kind;
  setText($("#device"), nameAddsNothing ? kind : `${kind}: ${info.device_name}`);
  setText($("#device-warning"), info.device_warning ?? "");
}

/** Finds out whether the key is the admin's, which is the only one that may list the tenants. */
async function identify(listing, options) {
  let tenants = null;
  if (hasKey() && !listing.tenant) {
    try {
      tenants = (await callForJson("GET", "v1/tenants", { ...options, asksForKey: false })).data;
    } catch (error) {
      if (![401, 403, 404].includes(error.status)) throw error; // a proxy may hide the route
    }
  }
  caller.isAdmin = tenants !== null;
  caller.tenantIds = (tenants ?? []).map((tenant) => tenant.id);
  caller.isKnown = true;
}

function showCaller() {
  const { isAdmin, tenant } = caller;
  const role = tenant ? `Tenant ${tenant.id}` : "Admin";
  setText($("#role"), isAdmin || tenant ? role : "");
  setText($("#open-load"), tenant ? "Upload…" : "Load…");
  $("#tenants-tab").hidden = !isAdmin;
  showOwnLimits(tenant);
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
    const isNewCaller = !caller.isKnown;
    if (isNewCaller) await identify(listing, options);
    caller.tenant = listing.tenant ?? null;
    showCaller();
    setText($("#base"), listing.base.id);
    showPool(listing.pool);
    showAdapters(listing.data);
    if (isNewCaller) showView();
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
onKeyChange(() => {
  forgetCaller();
  showCaller();
  showPool(null);
  deviceKnown = false;
  for (const part of ["#base", "#device", "#device-warning"]) setText($(part), "");
});
startKeys(() => {
  caller.isKnown = false;
  refresh();
});
startActions(() => {
  refresh();
  refreshView();
});
document.onvisibilitychange = refreshIfVisible;
ignoreStrayDoubleClicks();
startComparing(refresh, drawTable, findAdapter);
startTable(unload);
refresh();
