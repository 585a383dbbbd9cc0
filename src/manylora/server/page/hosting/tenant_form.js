// The dialog that creates a tenant, or changes its limits and its weight.

import { callToChange, onSubmit } from "../actions.js";
import { CallError } from "../api.js";
import { caller } from "../caller.js";
import { $, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";

const COUNT_LIMITS = ["requests_per_minute", "tokens_per_minute", "max_concurrent", "max_adapters"];
const ID = /^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$/;

const dialog = $("#tenant");
const form = $("form", dialog);
const fields = form.elements;

export function tenantPath(id) {
  return `v1/tenants/${encodeURIComponent(id)}`;
}

/** `tenant` is an item of GET /v1/tenants, or undefined for a new one. */
export function openTenantForm(tenant) {
  form.reset();
  setText($("h2", dialog), tenant ? "Change a tenant" : "New tenant");
  setText($(".primary", dialog), tenant ? "Save" : "Create");
  $(".note", dialog).hidden = caller.tenantIds.length > 0;
  fields.tenantId.readOnly = Boolean(tenant);
  if (tenant) {
    fields.tenantId.value = tenant.id;
    fields.weight.value = tenant.weight;
    for (const limit of COUNT_LIMITS) fields[limit].value = tenant.limits[limit] ?? "";
    showMaxBytes(tenant.limits.max_bytes);
  }
  dialog.showModal();
  if (tenant) fields.weight.focus();
}

/** Uses the largest unit that divides the limit, so that saving the form does not round it. */
function showMaxBytes(bytes) {
  if (bytes === null) return;
  const units = [...fields.unit.options].map((option) => Number(option.value));
  const unit = Math.max(...units.filter((each) => bytes % each === 0));
  fields.unit.value = unit;
  fields.max_bytes.value = bytes / unit;
}

function readLimits() {
  const read = (field, unit = 1) => (field.value === "" ? null : Math.round(field.value * unit));
  const limits = Object.fromEntries(COUNT_LIMITS.map((limit) => [limit, read(fields[limit])]));
  return { ...limits, max_bytes: read(fields.max_bytes, Number(fields.unit.value)) };
}

async function save() {
  const id = fields.tenantId.value.trim();
  const isNew = !fields.tenantId.readOnly;
  const body = { limits: readLimits(), weight: Number(fields.weight.value) };
  if (!ID.test(id)) {
    throw new CallError(
      "An id has only ASCII letters, digits, “_”, “.” and “-”, and starts with a letter or a digit.",
    );
  }
  // The same call creates and changes, so it would overwrite the limits of a tenant with this id.
  if (isNew && (await exists(id))) throw new CallError(`The tenant “${id}” exists already.`);
  await callToChange("PUT", tenantPath(id), body);
  return isNew ? `Created the tenant “${id}”. It needs a key next.` : `Changed the tenant “${id}”.`;
}

async function exists(id) {
  try {
    await callToChange("GET", tenantPath(id));
    return true;
  } catch (error) {
    if (error.status === 404) return false;
    throw error;
  }
}

onSubmit(dialog, save);
onKeyChange(() => {
  dialog.close();
  form.reset();
});
