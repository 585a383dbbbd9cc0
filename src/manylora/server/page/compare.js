// One prompt, and a column for the base model and for each chosen adapter.

import { call, events } from "./api.js";
import { $, arrange, copyOf, count, show } from "./dom.js";

// A browser opens six connections to one server. The base model and the listing take two.
export const MOST_CHOSEN = 4;
/** By the `model` that a request names; the base model's is empty. */
export const columns = new Map();
const form = $("#ask");
let running = null;

export function choose(name, chosen) {
  if (!chosen) {
    columns.get(name)?.request?.abort();
    columns.delete(name);
  } else if (!columns.has(name)) {
    const card = copyOf("#answer");
    const taken = [...columns.values()].map((column) => column.hue);
    const hue = [...Array(MOST_CHOSEN + 1).keys()].find((each) => !taken.includes(each));
    card.dataset.hue = hue;
    show($("h3", card), name || "Base model");
    columns.set(name, { card, hue });
  }
  arrange($("#answers"), [...columns.values()].map((column) => column.card));
}

async function answer(model, column) {
  const { card } = column;
  const { prompt, mode, tokens, temperature } = Object.fromEntries(new FormData(form));
  const chat = mode === "chat";
  const body = {
    model,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: Number(tokens),
    temperature: Number(temperature),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  const [reasoning, content] = [new Text(), new Text()];
  $(".reasoning", card).replaceChildren(reasoning);
  $(".content", card).replaceChildren(content);
  for (const part of card.querySelectorAll(".error, footer")) part.replaceChildren();
  card.ariaBusy = "true";
  const { signal } = (column.request = new AbortController());
  const began = performance.now();
  let first, cut;
  try {
    const response = await call("POST", chat ? "v1/chat/completions" : "v1/completions", body, signal);
    for await (const { choices: [choice], usage } of events(response)) {
      const now = performance.now();
      first ??= now;
      cut ||= choice?.finish_reason === "length";
      reasoning.appendData(choice?.delta?.reasoning ?? "");
      content.appendData(choice?.delta?.content ?? choice?.text ?? "");
      const made = usage?.completion_tokens ?? 0;
      const facts = [
        `${count(made)} ${made === 1 ? "token" : "tokens"}${cut ? " (the limit)" : ""}`,
        `first in ${count(Math.round(first - began))} ms`,
        now - first > 50 && `${count(Math.round((1000 * (made - 1)) / (now - first)))}/s`,
      ];
      show($("footer", card), facts.filter(Boolean).join(" · "));
    }
  } catch (error) {
    if (!signal.aborted) show($(".error", card), error.message);
  }
  card.ariaBusy = "false";
}

function setRunning(work) {
  running = work;
  $("#run").hidden = Boolean(work);
  $("#stop").hidden = !work;
}

export function startComparing(refresh) {
  choose("", true);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    setRunning(Promise.all([...columns].map(([model, column]) => answer(model, column))));
    setTimeout(refresh, 500); // to show the pool while they run
    await running;
    setRunning(null);
    refresh();
  };
  form.elements.prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  $("#stop").onclick = () => columns.forEach((column) => column.request?.abort());
}
