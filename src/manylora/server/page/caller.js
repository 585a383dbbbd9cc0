// Who the server takes the present key for. main.js finds that out, and the other parts read it.
// A `tenant` is a customer with its own adapters and keys, as GET /v1/adapters describes it.

const UNKNOWN = { isKnown: false, isAdmin: false, tenant: null, tenantIds: [] };

/** Only the admin is told the `tenantIds`. A plain API key, or none, is neither admin nor tenant. */
export const caller = { ...UNKNOWN };

export function forgetCaller() {
  Object.assign(caller, UNKNOWN);
}

/** A tenant can run the adapters that the admin shares, but cannot change them. */
export function mayChange(adapter) {
  return caller.tenant === null || !adapter.shared;
}

/** The admin can share any name but a tenant's, which starts with its id and a slash. */
export function mayShare(name) {
  return caller.isAdmin && !caller.tenantIds.some((id) => name.startsWith(`${id}/`));
}
