// Asks a classifier or an embedding adapter about the prompt, and puts its answer into words.
// An adapter's `kind` is as GET /v1/adapters gives it.

import { callForJson } from "../api.js";
import { formatCount } from "../dom.js";

const VALUES_SHOWN = 8;

/** By kind: the route to ask, and how to describe the one item of its reply. */
const KINDS = {
  classify: { path: "classify", describe: describeClass },
  embed: { path: "v1/embeddings", describe: (item) => describeVector(item.embedding) },
  token_classify: { path: "pooling", describe: (item) => describeTokens(item.data) },
};

export function isPooled(kind) {
  return Object.hasOwn(KINDS, kind);
}

/** Returns the answer's `text`, and the number of `tokens` that were read. */
export async function askPooled(model, kind, input, signal) {
  const { path, describe } = KINDS[kind];
  const reply = await callForJson("POST", path, { body: { model, input }, signal });
  return { text: describe(reply.data[0]), tokens: reply.usage.prompt_tokens };
}

function describeClass({ label, probs }) {
  return `${label}\n${listSome(probs)}`;
}

function describeVector(values) {
  return `An embedding of ${formatCount(values.length)} values\n${listSome(values)}`;
}

function describeTokens(rows) {
  const best = rows.map((probs) => probs.indexOf(Math.max(...probs)));
  return `Each token's class\n${best.join(" ")}`;
}

function listSome(values) {
  const shown = values.slice(0, VALUES_SHOWN).map((value) => value.toFixed(3));
  return shown.join(", ") + (values.length > VALUES_SHOWN ? ", …" : "");
}
