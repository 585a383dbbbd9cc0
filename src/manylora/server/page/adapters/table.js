// The table of adapters: filtered, sorted and shown a page at a time.
// An `adapter` is one item of the server's reply to GET /v1/adapters.

import { mayChange } from "../caller.js";
import {
  $, cloneTemplate, formatCount, formatSize, keepInPlace, setChildren, setText,
} from "../dom.js";
import { onKeyChange } from "../keys.js";
import { linkTo } from "../views.js";
import {
  MAX_ADAPTERS, adapterOf, canCompareMore, closeCard, comparedAdapters, hueOf, openCard,
} from "./compare.js";
import { SPLIT_SOURCE, describeSource, modelName } from "./names.js";

const PAGE_SIZE = 25;
const PLACE_LABELS = { device: "In the pool", host: "Host cache", source: "At its source" };
const KIND_LABELS = {
  generate: "Text", classify: "Classifier", token_classify: "Token classifier", embed: "Embedding",
};
/**
 * The number by which each column sorts, apart from the name's. A shared adapter's `traffic` is
 * null for a tenant.
 */
const COLUMN_VALUES = {
  kind: (adapter) => Object.keys(KIND_LABELS).indexOf(adapter.kind),
  rank: (adapter) => adapter.rank,
  bytes: (adapter) => adapter.bytes,
  place: (adapter) => ["source", "host", "device"].indexOf(adapter.place),
  active: (adapter) => adapter.traffic && adapter.traffic.running + adapter.traffic.waiting,
  requests: (adapter) => adapter.traffic?.requests,
  tokens: (adapter) => adapter.traffic?.generated_tokens,
};
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

const view = { sortBy: "name", descending: false, page: 0 };
let adapters = null; // by name and in the order of the names; null until the first listing
let rows = new Map(); // the rows now shown, by name
let onUnload;

export function findAdapter(name) {
  return adapters?.get(name);
}

export function listAdapters() {
  return [...(adapters?.values() ?? [])];
}

/** Shows a new listing, without moving what the user is looking at. */
export function showAdapters(listing) {
  const isFirst = adapters === null;
  listing.sort((a, b) => compareNames(a.id, b.id));
  adapters = new Map(listing.map((adapter) => [adapter.id, adapter]));
  keepInPlace(rowsBeingRead(), () => {
    if (isFirst) {
      // One place stays free, so that the user can tick another adapter at once.
      for (const adapter of listing.slice(0, MAX_ADAPTERS - 1)) openCard(adapter.id);
    }
    for (const name of comparedAdapters()) {
      if (!adapterOf(name)) closeCard(name);
    }
    drawTable();
  });
}

/** The rows in the window, if it is scrolled past the table's head. Otherwise the head stays. */
function rowsBeingRead() {
  if ($("#listing thead").getBoundingClientRect().bottom > 0) return [];
  return [...rows.values()].filter((row) => {
    const { top, bottom } = row.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  });
}

export function drawTable() {
  if (adapters === null) return;
  const matches = filteredAndSorted();
  const lastPage = Math.max(0, Math.ceil(matches.length / PAGE_SIZE) - 1);
  view.page = Math.min(view.page, lastPage);
  const start = view.page * PAGE_SIZE;

  const previousRows = rows;
  rows = new Map();
  for (const adapter of matches.slice(start, start + PAGE_SIZE)) {
    const row = previousRows.get(adapter.id) ?? makeRow(adapter.id);
    fillRow(row, adapter);
    rows.set(adapter.id, row);
  }
  setChildren($("#rows"), [...rows.values()]);

  setText($("#count"), formatCount(adapters.size));
  setText($("#range"), describeRange(start, matches.length));
  $("#previous").hidden = lastPage === 0;
  $("#next").hidden = lastPage === 0;
  $("#previous").disabled = view.page === 0;
  $("#next").disabled = view.page === lastPage;
  const order = view.descending ? "descending" : "ascending";
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentElement.ariaSort = button.dataset.sort === view.sortBy ? order : null;
  }
}

function filteredAndSorted() {
  const wanted = $("#filter").value.trim().toLowerCase();
  const matches = [...adapters.values()].filter(({ id }) => id.toLowerCase().includes(wanted));
  if (view.sortBy === "name") return view.descending ? matches.reverse() : matches;
  const valueOf = COLUMN_VALUES[view.sortBy];
  const sign = view.descending ? -1 : 1;
  return matches.sort((a, b) => sign * ((valueOf(a) ?? 0) - (valueOf(b) ?? 0))); // ties stay by name
}

/** The line under the table. `start` is the index of the first row among all that match. */
function describeRange(start, matchCount) {
  if (adapters.size === 0) return "None is loaded yet.";
  if (matchCount === 0) return "No name matches.";
  const hint = `Tick up to ${MAX_ADAPTERS} to compare. A name leads to its versions.`;
  if (matchCount <= PAGE_SIZE) return hint;
  const range = `${formatCount(start + 1)}–${formatCount(start + rows.size)}`;
  return `${range} of ${formatCount(matchCount)}. ${hint}`;
}

function makeRow(name) {
  const row = cloneTemplate("#adapter");
  setText($(".name", row), name);
  $(".name", row).href = linkTo("adapter", name);
  const checkbox = $("input", row);
  checkbox.ariaLabel = `Compare ${name}`;
  checkbox.onchange = () => {
    keepInPlace([row], () => { // the cards above the table change their height
      if (checkbox.checked) openCard(name);
      else closeCard(name);
      drawTable();
    });
  };
  $("button", row).ariaLabel = `Unload ${name}`;
  $("button", row).onclick = () => onUnload(name);
  return row;
}

function fillRow(row, adapter) {
  const hue = hueOf(adapter.id);
  const isCompared = hue !== undefined;
  row.dataset.hue = hue ?? 0;
  $("input", row).checked = isCompared;
  $("input", row).disabled = !isCompared && !canCompareMore();
  $("button", row).hidden = !mayChange(adapter);
  $(".tag", row).hidden = !adapter.shared;
  const arms = adapter.split?.map((arm) => modelName(arm.adapter, arm.digest));
  setText($(".source", row), arms?.join(", ") ?? describeSource(adapter.source));
  $(".source", row).title = [$(".source", row).textContent, adapter.digest].join("\n");
  setText($(".kind", row), KIND_LABELS[adapter.kind] ?? "–"); // unknown until it has been read
  $(".place", row).dataset.place = adapter.place;
  setText($(".place", row), describePlace(adapter));
  setText($(".bytes", row), formatSize(adapter.bytes));
  for (const column of ["rank", "active", "requests", "tokens"]) {
    setText($(`.${column}`, row), formatCount(COLUMN_VALUES[column](adapter)));
  }
}

function describePlace(adapter) {
  if (adapter.source === SPLIT_SOURCE) return "Split";
  return adapter.pinned ? "Pinned" : PLACE_LABELS[adapter.place];
}

/** A second click on a column reverses it. Names start from A, and numbers from the largest. */
function sortBy(column) {
  view.descending = column === view.sortBy ? !view.descending : column !== "name";
  view.sortBy = column;
  showPage(0);
}

function showPage(page) {
  view.page = page;
  keepInPlace([], drawTable);
}

/** `unload` is called with an adapter's name when its button is pressed. */
export function startTable(unload) {
  onUnload = unload;
  onKeyChange(() => {
    adapters = new Map();
    $("#filter").value = "";
    showPage(0);
    adapters = null;
    setText($("#count"), "");
    setText($("#range"), "");
  });
  $("#filter").oninput = () => showPage(0);
  $("#previous").onclick = () => showPage(view.page - 1);
  $("#next").onclick = () => showPage(view.page + 1);
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.onclick = () => sortBy(button.dataset.sort);
  }
}
