// The table of adapters, a page at a time, and loading and unloading them.

import { call } from "./api.js";
import { MOST_CHOSEN, choose, columns } from "./compare.js";
import { $, arrange, copyOf, count, show, size } from "./dom.js";

const PAGE = 25;
const PLACES = { device: "In the pool", host: "Host cache", source: "At its source" };
const VALUES = {
  name: (adapter) => adapter.id,
  rank: (adapter) => adapter.rank,
  bytes: (adapter) => adapter.bytes,
  place: (adapter) => -Object.keys(PLACES).indexOf(adapter.place),
  active: ({ traffic }) => traffic.running + traffic.waiting,
  requests: ({ traffic }) => traffic.requests,
  tokens: ({ traffic }) => traffic.generated_tokens,
};
const byName = new Intl.Collator("en", { numeric: true }).compare;
const view = { sort: "name", descending: false, page: 0 };
let adapters = null;
let rows = new Map();
let refresh;

export function showAdapters(list) {
  list.sort((a, b) => byName(a.id, b.id));
  if (!adapters) for (const { id } of list.slice(0, MOST_CHOSEN - 1)) choose(id, true);
  adapters = new Map(list.map((adapter) => [adapter.id, adapter]));
  for (const name of columns.keys()) if (name && !adapters.has(name)) choose(name, false);
  draw();
}

function draw() {
  if (!adapters) return;
  const wanted = $("#filter").value.trim().toLowerCase();
  const found = [...adapters.values()].filter(({ id }) => id.toLowerCase().includes(wanted));
  const value = VALUES[view.sort];
  const sign = view.descending ? -1 : 1;
  if (view.sort !== "name") found.sort((a, b) => sign * (value(a) - value(b)));
  else if (view.descending) found.reverse();
  const last = Math.max(0, Math.ceil(found.length / PAGE) - 1);
  view.page = Math.min(view.page, last);
  const start = view.page * PAGE;
  const shown = found.slice(start, start + PAGE);
  rows = new Map(shown.map((each) => [each.id, fill(rows.get(each.id) ?? makeRow(each.id), each)]));
  arrange($("#rows"), [...rows.values()]);
  show($("#count"), count(adapters.size));
  const range = last ? `${count(start + 1)}–${count(start + shown.length)} of ${count(found.length)}. ` : "";
  const none = adapters.size ? "No name matches." : "None is loaded yet.";
  show($("#range"), found.length ? `${range}Tick up to ${MOST_CHOSEN} to compare.` : none);
  $("#previous").hidden = $("#next").hidden = !last;
  $("#previous").disabled = view.page === 0;
  $("#next").disabled = view.page === last;
  for (const button of document.querySelectorAll("[data-sort]")) {
    const order = view.descending ? "descending" : "ascending";
    button.parentElement.ariaSort = button.dataset.sort === view.sort ? order : null;
  }
}

function makeRow(name) {
  const row = copyOf("#adapter");
  show($(".name", row), name);
  $("input", row).ariaLabel = `Compare ${name}`;
  $("input", row).onchange = (event) => {
    choose(name, event.target.checked);
    draw();
  };
  $("button", row).ariaLabel = `Unload ${name}`;
  $("button", row).onclick = () => unload(name);
  return row;
}

function fill(row, adapter) {
  const column = columns.get(adapter.id);
  row.dataset.hue = column?.hue ?? 0;
  $("input", row).checked = Boolean(column);
  $("input", row).disabled = !column && columns.size > MOST_CHOSEN;
  show($(".source", row), adapter.source);
  $(".source", row).title = [adapter.source, adapter.digest].join("\n");
  $(".place", row).dataset.place = adapter.place;
  show($(".place", row), adapter.pinned ? "Pinned" : PLACES[adapter.place]);
  show($(".bytes", row), size(adapter.bytes));
  for (const key of ["rank", "active", "requests", "tokens"]) {
    show($(`.${key}`, row), count(VALUES[key](adapter)));
  }
  return row;
}

const pathOf = (name) => `v1/adapters/${encodeURIComponent(name)}`;

function report(text, failed = false) {
  show($("#outcome"), text);
  $("#outcome").className = failed ? "error" : "muted";
}

async function unload(name) {
  if (!confirm(`Unload “${name}”? New requests for it will fail.`)) return;
  try {
    const { deleted } = await (await call("DELETE", pathOf(name))).json();
    report(`Unloaded “${name}”.${deleted ? "" : " It stays listed while its folder is in --lora-dir."}`);
  } catch (error) {
    report(error.message, true);
  }
  refresh();
}

async function load(event) {
  event.preventDefault();
  const { adapter, source, pinned, go } = event.target.elements;
  const name = adapter.value.trim();
  go.disabled = true;
  show($("#load .error"), "");
  try {
    await call("PUT", pathOf(name), { source: source.value.trim(), pinned: pinned.checked });
    $("#load").close();
    event.target.reset();
    report(`Loaded “${name}”.`);
    if (columns.size <= MOST_CHOSEN) choose(name, true);
    refresh();
  } catch (error) {
    show($("#load .error"), error.message);
    if (!$("#load").open) report(error.message, true);
  }
  go.disabled = false;
}

export function startManaging(onChange) {
  refresh = onChange;
  const turn = (changes) => {
    Object.assign(view, changes);
    draw();
  };
  $("#filter").oninput = () => turn({ page: 0 });
  $("#previous").onclick = () => turn({ page: view.page - 1 });
  $("#next").onclick = () => turn({ page: view.page + 1 });
  $("thead").onclick = ({ target: { dataset: { sort } } }) => {
    if (sort) turn({ sort, page: 0, descending: sort === view.sort ? !view.descending : sort !== "name" });
  };
  const form = $("#load form");
  const { adapter, go } = form.elements;
  form.oninput = () => show(go, adapters?.has(adapter.value.trim()) ? "Replace" : "Load");
  form.onsubmit = load;
  $("#open-load").onclick = () => {
    form.oninput();
    show($("#load .error"), "");
    $("#load").showModal();
  };
}
