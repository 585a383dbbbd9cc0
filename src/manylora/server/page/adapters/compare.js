// The prompt, and a card with the streamed answer of each model that is being compared.
// A model is named as in a request: by an adapter's name, by NAME@DIGEST for one of its versions,
// or by BASE_MODEL.

import { callForEvents } from "../api.js";
import { $, cloneTemplate, formatCount, setChildren, setText } from "../dom.js";
import { onKeyChange } from "../keys.js";
import { shortDigest, withoutDigest } from "./names.js";
import { askPooled, isPooled } from "./pooled.js";

// A browser opens six connections to one server. The base model and the listing take two.
export const MAX_ADAPTERS = 4;
const BASE_MODEL = "";
const ADAPTER_HUES = [1, 2, 3, 4]; // values of `data-hue` in style.css; the base model has 0
const MIN_MS_FOR_RATE = 50; // tokens a second mean little over a shorter time

const form = $("#ask");
/** By model: its `element`, its `hue`, and the AbortController of its latest `request`. */
const cards = new Map();
let running = false;
let onCardsChanged;
let findAdapter;

/** The colour of an adapter's card, or undefined if it has none. */
export function hueOf(name) {
  return cards.get(name)?.hue;
}

export function comparedAdapters() {
  return [...cards.keys()].filter((model) => model !== BASE_MODEL);
}

export function canCompareMore() {
  return comparedAdapters().length < MAX_ADAPTERS;
}

/** Adds a model's card, unless it is there already or no more adapters fit. */
export function openCard(model) {
  const isBase = model === BASE_MODEL;
  if (cards.has(model) || (!isBase && !canCompareMore())) return;
  const takenHues = comparedAdapters().map(hueOf);
  const hue = isBase ? 0 : ADAPTER_HUES.find((each) => !takenHues.includes(each));
  const title = isBase ? "Base model" : model;
  const element = cloneTemplate("#answer");
  element.dataset.hue = hue;
  setText($("h3", element), title);
  $("button", element).ariaLabel = `Close ${title}`;
  $("button", element).onclick = () => {
    closeCard(model);
    onCardsChanged();
  };
  cards.set(model, { element, hue, request: null });
  drawCards();
}

/**
 * Adds the card of one version or arm of `adapter`, and goes to the prompt. Other adapters' cards
 * are closed so that those of this one stand side by side, and the oldest too if no more fit.
 */
export function bringToCompare(model, adapter) {
  const related = [adapter.id, ...(adapter.split ?? []).map((arm) => arm.adapter)];
  for (const each of comparedAdapters()) {
    if (!related.includes(adapterOf(each)?.id)) closeCard(each);
  }
  if (!cards.has(model) && !canCompareMore()) closeCard(comparedAdapters()[0]);
  openCard(model);
  onCardsChanged();
  cards.get(model).element.scrollIntoView({ block: "nearest" });
  form.elements.prompt.focus();
}

/** The listing's item for a model, which may be one version of it. */
export function adapterOf(model) {
  return findAdapter(model) ?? findAdapter(withoutDigest(model));
}

/** Removes a model's card, and stops its answer. */
export function closeCard(model) {
  cards.get(model)?.request?.abort();
  cards.delete(model);
  drawCards();
}

function drawCards() {
  const models = comparedAdapters();
  if (cards.has(BASE_MODEL)) models.unshift(BASE_MODEL);
  setChildren($("#answers"), models.map((model) => cards.get(model).element));
  form.elements.base.checked = cards.has(BASE_MODEL);
  $("#run").disabled = cards.size === 0;
}

/** The path and the body of the request that the form describes. */
function requestFor(model) {
  const { prompt, mode, tokens, temperature } = Object.fromEntries(new FormData(form));
  const options = {
    model,
    max_tokens: Number(tokens),
    temperature: Number(temperature),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  if (mode === "chat") {
    const messages = [{ role: "user", content: prompt }];
    return { path: "v1/chat/completions", body: { ...options, messages } };
  }
  return { path: "v1/completions", body: { ...options, prompt } };
}

/** A card's footer. The times are in milliseconds since the request was sent. */
function describeProgress({ tokens, firstMs, latestMs, hitLimit, digest }) {
  const unit = tokens === 1 ? "token" : "tokens";
  const note = hitLimit ? " (the limit)" : "";
  const facts = [
    `${formatCount(tokens)} ${unit}${note}`,
    `first in ${formatCount(Math.round(firstMs))} ms`,
  ];
  const decodingMs = latestMs - firstMs;
  if (decodingMs > MIN_MS_FOR_RATE) {
    facts.push(`${formatCount(Math.round((1000 * (tokens - 1)) / decodingMs))}/s`);
  }
  if (digest) facts.push(`version ${shortDigest(digest)}`);
  return facts.join(" · ");
}

async function streamAnswer(model, element, signal) {
  const reasoning = new Text();
  const content = new Text();
  $(".reasoning", element).replaceChildren(reasoning);
  $(".content", element).replaceChildren(content);
  const { path, body } = requestFor(model);
  const began = performance.now();
  const progress = { tokens: 0, firstMs: null, latestMs: null, hitLimit: false };
  const isSplit = Boolean(findAdapter(model)?.split);
  for await (const event of callForEvents(path, body, signal)) {
    const choice = event.choices[0]; // the last event has only the usage
    reasoning.appendData(choice?.delta?.reasoning ?? "");
    content.appendData(choice?.delta?.content ?? choice?.text ?? "");
    progress.latestMs = performance.now() - began;
    progress.firstMs ??= progress.latestMs;
    progress.tokens = event.usage?.completion_tokens ?? progress.tokens;
    if (choice?.finish_reason === "length") progress.hitLimit = true;
    if (isSplit) progress.digest ??= event.adapter_digest;
    setText($("footer", element), describeProgress(progress));
  }
}

/** A classifier or an embedding adapter reads the prompt as it is typed, without a chat template. */
async function showPooled(model, kind, element, signal) {
  const began = performance.now();
  const { text, tokens } = await askPooled(model, kind, form.elements.prompt.value, signal);
  const ms = Math.round(performance.now() - began);
  setText($(".content", element), text);
  const unit = tokens === 1 ? "token" : "tokens";
  setText($("footer", element), `${formatCount(tokens)} ${unit} read in ${formatCount(ms)} ms`);
}

/** Asks one model, and shows its answer in its card. A failure is shown there too. */
async function answer(model, card) {
  const { element } = card;
  const parts = element.querySelectorAll(".reasoning, .content, .error, .stopped, footer");
  for (const part of parts) setText(part, "");
  element.ariaBusy = "true";
  card.request = new AbortController();
  const { signal } = card.request;
  const adapter = adapterOf(model);
  const armKinds = (adapter?.split ?? []).map((arm) => findAdapter(arm.adapter)?.kind);
  const kind = adapter?.kind ?? armKinds.find(Boolean); // unknown until the server has read it
  try {
    if (isPooled(kind)) await showPooled(model, kind, element, signal);
    else await streamAnswer(model, element, signal);
  } catch (error) {
    if (signal.aborted) setText($(".stopped", element), "Stopped before the end.");
    else setText($(".error", element), error.message);
  }
  element.ariaBusy = "false";
}

/** Puts Stop in the place of Run or the reverse, and passes the keyboard's focus on. */
function setRunning(value) {
  running = value;
  const leaving = running ? $("#run") : $("#stop");
  const coming = running ? $("#stop") : $("#run");
  const hadFocus = document.activeElement === leaving;
  leaving.hidden = true;
  coming.hidden = false;
  if (hadFocus) coming.focus({ preventScroll: true });
}

/**
 * `refresh` reads the server's figures again. `onChange` is called when the user changes the cards.
 * `find` gives the listing's item for an adapter's name.
 */
export function startComparing(refresh, onChange, find) {
  findAdapter = find;
  onCardsChanged = onChange;
  openCard(BASE_MODEL);
  onKeyChange(() => {
    for (const model of [...cards.keys()]) closeCard(model);
    form.elements.prompt.value = "";
    openCard(BASE_MODEL);
  });
  form.elements.base.onchange = (event) => {
    if (event.target.checked) openCard(BASE_MODEL);
    else closeCard(BASE_MODEL);
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    setRunning(true);
    setTimeout(refresh, 500); // to show the pool while the answers run
    await Promise.all([...cards].map(([model, card]) => answer(model, card)));
    setRunning(false);
    refresh();
  };
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (event.repeat) {
      event.preventDefault(); // a key that is held down would run and stop in turn
    } else if (event.target === form.elements.prompt) {
      event.preventDefault();
      form.requestSubmit();
    }
  };
  $("#stop").onclick = () => {
    for (const card of cards.values()) card.request?.abort();
  };
}
