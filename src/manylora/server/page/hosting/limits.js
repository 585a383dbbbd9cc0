// A tenant's use of its limits, in words. A limit of null is no limit.
// A `tenant` is as GET /v1/tenants gives it to the admin, or GET /v1/adapters to that tenant.

import { $, formatCount, formatSize, setText } from "../dom.js";

export function describeLimits({ adapters, bytes, limits }) {
  const outOf = (used, limit, format) => {
    return limit === null ? format(used) : `${format(used)} of ${format(limit)}`;
  };
  const atMost = (limit) => (limit === null ? "No limit" : formatCount(limit));
  return [
    outOf(adapters, limits.max_adapters, formatCount),
    outOf(bytes, limits.max_bytes, formatSize),
    atMost(limits.requests_per_minute),
    atMost(limits.tokens_per_minute),
    atMost(limits.max_concurrent),
  ];
}

/** Shows a tenant its own limits, or with null hides them. */
export function showOwnLimits(tenant) {
  const texts = tenant ? describeLimits(tenant) : [];
  $("#limits").hidden = tenant === null;
  $("#limits").querySelectorAll("dd").forEach((dd, index) => setText(dd, texts[index] ?? ""));
}
