// The view of usage: its filters, its plot and its totals. Times are seconds since 1970, in UTC.
// A `row` is one item of the reply to GET /v1/usage: an hour's counts for a tenant and an adapter.

import { caller } from "../caller.js";
import { $, create, formatCount, formatTime, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { PagedTable, fillTable } from "../rows.js";
import { addView, readForView } from "../views.js";
import { drawPlot } from "./plot.js";
import { COUNTS, DAY, HOUR, periodOf, sumBy, sumOf } from "./usage_sums.js";

const STEPS = { hour: HOUR, day: DAY };
/** The parts of a bar, from the bottom. The cached tokens are among a row's prompt tokens. */
const SERIES = {
  tokens: [
    { label: "Prompt, not cached", valueOf: (sum) => sum.prompt_tokens - sum.cached_tokens },
    { label: "Prompt, cached", valueOf: (sum) => sum.cached_tokens },
    { label: "Completion", valueOf: (sum) => sum.completion_tokens },
  ],
  requests: [{ label: "Requests", valueOf: (sum) => sum.requests }],
};
// A filter's value is "" for all, or this mark and a name. The mark alone stands for a row's null.
const MARK = "=";
const NO_TENANT = "No tenant";
const BASE_MODEL = "Base model";

const form = $("#usage-filters");
const fields = form.elements;
const totals = new PagedTable($("#totals"), (sum) => cellsOf(sum.title, sum));
let usage = null; // the `rows` that were read, with their period's `start` and `end`

async function read() {
  fields.tenant.parentElement.hidden = !caller.isAdmin;
  $("#totals-by [value=tenant]").hidden = !caller.isAdmin;
  offerTenants([]);
  const { start, end, isOver } = periodOf(fields.period.value, Date.now() / 1000);
  const query = { start, end: isOver ? end : "", tenant: fields.tenant.value.slice(MARK.length) };
  const reply = await readForView(`v1/usage?${new URLSearchParams(query)}`);
  if (!reply) return;
  const rows = reply.data.filter((row) => passes(fields.tenant, row.tenant));
  const lastHour = rows.at(-1)?.hour ?? start; // the server's clock may be ahead of the browser's
  usage = { rows, start, end: Math.max(end, lastHour + HOUR) };
  offerTenants(rows);
  offer(fields.usedAdapter, rows.map((row) => row.adapter), BASE_MODEL);
  draw();
}

/** The rows also name tenants that have been deleted. */
function offerTenants(rows) {
  offer(fields.tenant, [null, ...caller.tenantIds, ...rows.map((row) => row.tenant)], NO_TENANT);
}

/** Gives a filter these names to choose from. What is chosen now stays. */
function offer(select, names, nullText) {
  const chosen = select.value;
  const values = new Set(names.map((name) => MARK + (name ?? "")));
  if (chosen) values.add(chosen);
  select.replaceChildren(new Option("All", ""));
  for (const value of [...values].sort()) {
    select.add(new Option(value.slice(MARK.length) || nullText, value));
  }
  select.value = chosen;
}

function passes(select, name) {
  return select.value === "" || select.value === MARK + (name ?? "");
}

function draw() {
  $("#usage-results").hidden = usage === null;
  const rows = (usage?.rows ?? []).filter((row) => passes(fields.usedAdapter, row.adapter));
  const step = STEPS[fields.step.value];
  const byTime = sumBy(rows, (row) => row.hour - (row.hour % step));
  drawPlot(usage && {
    start: usage.start - (usage.start % step),
    end: Math.ceil(usage.end / step) * step,
    step,
    sums: byTime,
    series: SERIES[fields.measure.value],
    title: `${fields.measure.selectedOptions[0].text} per ${fields.step.value}`,
  });
  const grouping = $("#totals-by");
  setText($("#totals th"), grouping.selectedOptions[0].text);
  totals.show(grouping.value === "time" ? timeTotals(byTime, step) : nameTotals(rows, grouping.value));
  fillTable($("#totals"), rows.length ? [cellsOf("Total", sumOf(rows))] : [], $("#totals").tFoot);
  $("#totals-head").hidden = rows.length === 0;
}

function timeTotals(byTime, step) {
  const titled = ([time, sum]) => ({ ...sum, title: formatTime(time, { withHour: step < DAY }) });
  return [...byTime].map(titled).reverse();
}

/** The sums for each tenant or each adapter, with the most tokens first. */
function nameTotals(rows, field) {
  const nullText = field === "tenant" ? NO_TENANT : BASE_MODEL;
  const titleOf = (name) => (name === null ? nullText : create("span", { className: "name" }, name));
  const tokensOf = (sum) => sum.prompt_tokens + sum.completion_tokens;
  return [...sumBy(rows, (row) => row[field])]
    .map(([name, sum]) => ({ ...sum, title: titleOf(name) }))
    .sort((a, b) => tokensOf(b) - tokensOf(a));
}

function cellsOf(title, sum) {
  return [title, ...COUNTS.map((count) => formatCount(sum[count]))];
}

function clear() {
  usage = null;
  draw();
}

form.onchange = ({ target }) => {
  if (target === fields.period) fields.step.value = target.selectedOptions[0].dataset.step;
  if (target === fields.tenant) fields.usedAdapter.value = "";
  if (target === fields.period || target === fields.tenant) read();
  else draw();
};
$("#totals-by").onchange = draw;
addView("usage", { read, clear });
onKeyChange(() => {
  form.reset();
  $("#totals-by").value = "adapter";
  for (const select of [fields.tenant, fields.usedAdapter]) {
    select.replaceChildren(new Option("All", ""));
  }
});
