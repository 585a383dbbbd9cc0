// Draws sums over time as stacked bars, in SVG. Times are seconds since 1970, in UTC.
//
// A `plot` has a bar for each `step` from `start` up to `end`. `sums` is a Map by a bar's time,
// each of the `series` has a `label` and takes its `valueOf` a sum, and `title` names the y axis.

import { $, create, formatCount, formatTime } from "../dom.js";
import { DAY, HOUR } from "./usage_sums.js";

const HEIGHT = 300;
const MARGIN = { top: 12, right: 20, bottom: 48, left: 64 };
const MAX_VALUE_TICKS = 5;
const MIN_TIME_TICK_PIXELS = 64;
const TIME_TICK_STEPS = [HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY, 14 * DAY];
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DATES = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

const svg = $("#plot svg");
let shown = null;

/** With null, it empties the plot. */
export function drawPlot(plot) {
  shown = plot;
  svg.replaceChildren();
  $("#legend").replaceChildren();
  if (plot === null) return;

  // One unit is one pixel, so that the labels have the same size on every screen.
  const right = $("#plot").clientWidth - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const heightOf = (sum) => plot.series.reduce((total, each) => total + each.valueOf(sum), 0);
  const ticks = valueTicks(Math.max(1, ...[...plot.sums.values()].map(heightOf)));
  const x = scale(plot.start, plot.end, MARGIN.left, right);
  const y = scale(0, ticks.at(-1), bottom, MARGIN.top);
  const middle = { x: (MARGIN.left + right) / 2, y: (MARGIN.top + bottom) / 2 };

  svg.setAttribute("height", HEIGHT);
  svg.ariaLabel = `${plot.title}. The totals below have the figures.`;
  for (const value of ticks) {
    add(svg, "line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) });
    add(svg, "text", { class: "y-tick", x: MARGIN.left - 8, y: y(value) }, COMPACT.format(value));
  }
  drawTimeTicks(plot, x, bottom);
  const sideways = `translate(12 ${middle.y}) rotate(-90)`;
  add(svg, "text", { class: "axis", transform: sideways }, plot.title);
  add(svg, "text", { class: "axis", x: middle.x, y: HEIGHT - 6 }, "Time (UTC)");
  for (const [time, sum] of plot.sums) drawBar(plot, time, sum, x, y);
  if (plot.sums.size === 0) add(svg, "text", { class: "empty", ...middle }, "No requests in this period.");
  plot.series.forEach(({ label }, index) => {
    const item = create("li", {}, label);
    item.dataset.series = index;
    $("#legend").append(item);
  });
}

function drawBar({ step, series }, time, sum, x, y) {
  const room = x(time + step) - x(time);
  const gap = room > 4 ? room * 0.1 : 0;
  const bar = add(svg, "g", { class: "column" });
  const figures = series.map(({ label, valueOf }) => `${label}: ${formatCount(valueOf(sum))}`);
  add(bar, "title", {}, [formatTime(time, { withHour: step < DAY }), ...figures].join("\n"));
  let below = 0;
  series.forEach(({ valueOf }, index) => {
    const top = below + valueOf(sum);
    add(bar, "rect", {
      "data-series": index,
      x: x(time) + gap,
      width: Math.max(1, room - 2 * gap),
      y: y(top),
      height: Math.max(0, y(below) - y(top)),
    });
    below = top;
  });
}

function drawTimeTicks({ start, end, step }, x, bottom) {
  const fits = (each) => each >= step && x(start + each) - x(start) >= MIN_TIME_TICK_PIXELS;
  const tickStep = TIME_TICK_STEPS.find(fits) ?? TIME_TICK_STEPS.at(-1);
  const alignment = Math.min(tickStep, DAY);
  for (let time = Math.ceil(start / alignment) * alignment; time < end; time += tickStep) {
    const at = x(time + step / 2); // under the middle of its bar
    const hour = String((time % DAY) / HOUR).padStart(2, "0");
    const text = time % DAY === 0 ? DATES.format(1000 * time) : `${hour}:00`;
    add(svg, "line", { x1: at, x2: at, y1: bottom, y2: bottom + 5 });
    add(svg, "text", { class: "x-tick", x: at, y: bottom + 19 }, text);
  }
}

/** Whole numbers from 0 to at least `highest`, a step of 1, 2 or 5 times a power of ten apart. */
function valueTicks(highest) {
  const least = Math.max(1, highest / MAX_VALUE_TICKS);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= least);
  return Array.from({ length: Math.ceil(highest / step) + 1 }, (_, index) => index * step);
}

function scale(from, to, fromPixel, toPixel) {
  return (value) => fromPixel + ((value - from) / (to - from)) * (toPixel - fromPixel);
}

function add(parent, name, attributes, text = "") {
  const element = document.createElementNS(svg.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

new ResizeObserver(() => drawPlot(shown)).observe($("#plot"));
