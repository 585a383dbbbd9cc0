// Keeps the page up to date with the server.

import { showAdapters, startManaging } from "./adapters.js";
import { askForKeys, call } from "./api.js";
import { startComparing } from "./compare.js";
import { $, show, size } from "./dom.js";

const PAUSE_MS = 3000;
let timer;
let latest = 0;

function showPool(pool) {
  show($("#pool-bytes"), size(pool.bytes));
  for (const part of ["adapters", "kv", "cached", "free"]) {
    const piece = $(`#pool i.${part}`);
    piece.style.flexGrow = (100 * pool[part]) / pool.bytes;
    piece.hidden = !pool[part];
    show($(`#pool .${part} dd`), size(pool[part]));
  }
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  let pause = PAUSE_MS;
  try {
    const { base, pool, data } = await (await call("GET", "v1/adapters")).json();
    if (turn !== latest) return;
    show($("#base"), base.id);
    show($("#trouble"), "");
    showPool(pool);
    showAdapters(data);
    pause += data.length; // a long list costs the server more
  } catch (error) {
    if (turn !== latest) return;
    show($("#trouble"), error.status ? error.message : "The server cannot be reached. Trying again…");
    if (error.status === 401) return;
  }
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

for (const button of document.querySelectorAll("dialog .close")) {
  button.onclick = () => button.closest("dialog").close();
}
$("#open-keys").onclick = async () => (await askForKeys()) && refresh();
document.onvisibilitychange = () => document.hidden || refresh();
startComparing(refresh);
startManaging(refresh);
refresh();
