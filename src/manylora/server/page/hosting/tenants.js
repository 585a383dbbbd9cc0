// The admin's view of the tenants. A `tenant` is one item of the reply to GET /v1/tenants.

import { callToChange, confirmAndChange } from "../actions.js";
import { caller } from "../caller.js";
import { $, create, formatCount, plural, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { PagedTable, rowButton } from "../rows.js";
import { addView, readForView } from "../views.js";
import { describeLimits } from "./limits.js";
import { openTenantForm, tenantPath } from "./tenant_form.js";
import { openTenantKeys } from "./tenant_keys.js";

const section = $("#tenants-view");
const filter = $("#tenant-filter");
const table = new PagedTable($("table", section), cellsOf);
const compareIds = new Intl.Collator("en", { numeric: true }).compare;
let tenants = null; // until they have been read

async function read() {
  const reply = await readForView("v1/tenants");
  if (!reply) return;
  tenants = reply.data.sort((a, b) => compareIds(a.id, b.id));
  caller.tenantIds = tenants.map((tenant) => tenant.id);
  draw({ keepPage: true });
}

function draw(paging) {
  const wanted = filter.value.trim().toLowerCase();
  const matches = (tenants ?? []).filter(({ id }) => id.toLowerCase().includes(wanted));
  table.show(matches, paging);
  setText($("#tenant-count"), tenants ? formatCount(tenants.length) : "");
  let hint = "";
  if (tenants?.length === 0) {
    hint = "There is none yet. A tenant is a customer with its own keys, adapters, limits and usage.";
  } else if (tenants && matches.length === 0) {
    hint = "No id matches.";
  }
  setText($(".hint", section), hint);
}

function cellsOf(tenant) {
  const { id } = tenant;
  return [
    create("span", { className: "name" }, id),
    ...describeLimits(tenant),
    String(tenant.weight),
    formatCount(tenant.keys.length),
    [
      rowButton("Keys", `of ${id}`, () => openTenantKeys(tenant)),
      rowButton("Change", id, () => openTenantForm(tenant)),
      rowButton("Delete", id, () => deleteTenant(id), "danger"),
    ],
  ];
}

function deleteTenant(id) {
  return confirmAndChange({
    question: `Delete the tenant “${id}”? All its adapters, with their versions, and its keys are ` +
      "deleted too. This cannot be undone. Its usage stays on record.",
    failure: `Could not delete “${id}”`,
    async work() {
      const { adapters } = await callToChange("DELETE", tenantPath(id));
      return `Deleted the tenant “${id}” and ${plural(adapters.length, "adapter")}.`;
    },
  });
}

filter.oninput = () => draw();
$("#new-tenant").onclick = () => openTenantForm();
addView("tenants", {
  read,
  clear() {
    tenants = null;
    draw();
  },
});
onKeyChange(() => {
  filter.value = "";
});
