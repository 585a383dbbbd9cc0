// Turns the files that a user has chosen into the multipart body of an upload.

import { CallError } from "../api.js";

const CONFIG = "adapter_config.json";
const WEIGHTS = ["adapter_model.safetensors", "adapters.safetensors"]; // PEFT's, then MLX's
const TRAINED_TOWER = "vit.safetensors";
/** The server takes each of these as a part of the same name, and refuses any other. */
export const OPTIONAL_FILES = [
  "new_embeddings.safetensors",
  "tokenizer.json",
  "tokenizer_config.json",
  "tokenizer.model",
  "vocab.json",
  "merges.txt",
  "special_tokens_map.json",
  "added_tokens.json",
  "generation_config.json",
  "chat_template.jinja",
  "chat_template.json",
  "additional_chat_templates/tool_use.jinja",
  "modules.json",
  "config_sentence_transformers.json",
  "sentence_bert_config.json",
  "config.json",
  "1_Pooling/config.json",
  "2_Dense/config.json",
  "2_Normalize/config.json",
  "3_Normalize/config.json",
  "2_Dense/model.safetensors",
  "2_Dense/pytorch_model.bin",
];

/** Returns the `parts` to send, as a Map of files by part name, and the paths that are `leftOut`. */
export function sortFiles(files) {
  const byPath = new Map(files.map((file) => [pathInFolder(file), file]));
  const weights = WEIGHTS.find((path) => byPath.has(path));
  const parts = new Map();
  const leftOut = [];
  for (const [path, file] of byPath) {
    if (path === CONFIG) parts.set("config", file);
    else if (path === weights) parts.set("weights", file);
    else if (OPTIONAL_FILES.includes(path)) parts.set(path, file);
    else leftOut.push(path);
  }
  return { parts, leftOut };
}

/** `switches` are further parts, such as `pinned`. */
export async function uploadBody(files, switches) {
  const { parts, leftOut } = sortFiles(files);
  if (!parts.has("weights") && leftOut.includes("adapter_model.bin")) {
    throw new CallError("Only safetensors can be uploaded. Save it with safe_serialization=True.");
  }
  if (!parts.has("config") || !parts.has("weights")) {
    throw new CallError(`Choose ${CONFIG} and ${WEIGHTS[0]}, or the folder that has them.`);
  }
  if (leftOut.includes(TRAINED_TOWER)) {
    throw new CallError(`${TRAINED_TOWER} is a fully trained vision tower, which cannot be served.`);
  }
  const body = new FormData();
  for (const [name, value] of Object.entries(switches)) body.append(name, String(value));
  for (const [name, file] of parts) {
    await checkReadable(file);
    body.append(name, file, "file");
  }
  return body;
}

/** A browser refuses a file that has changed since it was chosen, as if the network were down. */
async function checkReadable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new CallError(`${file.name} has changed or is gone. Choose the files again.`);
  }
}

/** The path of a chosen folder's file starts with the folder's name. A single file has none. */
function pathInFolder(file) {
  return file.webkitRelativePath.split("/").slice(1).join("/") || file.name;
}
