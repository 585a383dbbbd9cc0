// How adapters, their versions and their sources are written in addresses and on the screen.
// A `digest` is the hash of a version's content, and "NAME@DIGEST" is that version's model name.

import { CallError } from "../api.js";

const SHORT_DIGEST_CHARS = 12; // the fewest by which the server finds a version
export const SPLIT_SOURCE = "<split>";
const SOURCE_LABELS = new Map([
  ["<upload>", "Uploaded"],
  [SPLIT_SOURCE, "A split"],
  ["<server>", "From the admin"],
]);

export function pathOf(name) {
  if (name === "") throw new CallError("An adapter needs a name.");
  // A browser resolves these as steps in the path, however they are escaped.
  if (name === "." || name === "..") {
    throw new CallError(`A browser cannot send the name “${name}” in an address.`);
  }
  return `v1/adapters/${encodeURIComponent(name.toWellFormed())}`;
}

export function shortDigest(digest) {
  return digest.slice(0, SHORT_DIGEST_CHARS);
}

/** The model name of a version. Without a digest, it is that of whichever version is present. */
export function modelName(name, digest) {
  return digest ? `${name}@${shortDigest(digest)}` : name;
}

/** The adapter's name in a version's model name. */
export function withoutDigest(model) {
  return model.replace(/@[0-9a-f]{12,64}$/, "");
}

export function describeSource(source) {
  return SOURCE_LABELS.get(source) ?? source;
}
