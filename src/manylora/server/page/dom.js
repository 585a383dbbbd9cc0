// Helpers to change the page and to format numbers.
// Text reaches the page only as text nodes, so names and answers never become markup.

export function $(selector, within = document) {
  return within.querySelector(selector);
}

export function cloneTemplate(selector) {
  return $(selector).content.firstElementChild.cloneNode(true);
}

/** Makes an element with these properties. Each of the `children` is a node or a text. */
export function create(name, properties, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

export function tag(text) {
  return create("span", { className: "tag" }, text);
}

/** Sets an element's text. Equal text is left alone, so that a refresh keeps a selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Sets an element's children. Those already in order are left alone, and the focus is kept. */
export function setChildren(parent, children) {
  const focused = document.activeElement;
  for (const child of [...parent.children]) {
    if (!children.includes(child)) child.remove();
  }
  children.forEach((child, index) => {
    const present = parent.children[index] ?? null;
    if (child !== present) parent.insertBefore(child, present);
  });
  if (parent.contains(focused)) focused.focus({ preventScroll: true });
}

/** Calls `change`, and then scrolls so that most of the `anchors` are where they were. */
export function keepInPlace(anchors, change) {
  const topOf = (element) => element.getBoundingClientRect().top;
  const topsBefore = new Map(anchors.map((anchor) => [anchor, topOf(anchor)]));
  // Without this, the browser scrolls up when the page gets shorter.
  document.body.style.minHeight = `${scrollY + innerHeight}px`;
  change();
  const shifts = anchors
    .filter((anchor) => anchor.isConnected)
    .map((anchor) => topOf(anchor) - topsBefore.get(anchor))
    .sort((a, b) => a - b);
  const medianShift = shifts[Math.floor(shifts.length / 2)];
  if (medianShift) scrollBy(0, medianShift);
  const mostlyBlank = $("main").getBoundingClientRect().bottom < innerHeight / 4;
  if (mostlyBlank) document.body.style.minHeight = "";
}

/**
 * Drops the second click of a double click if it lands on another element than the first.
 * That happens when the first click changes the page, as when Stop takes the place of Run.
 */
export function ignoreStrayDoubleClicks() {
  let firstTarget = null;
  const onClick = (event) => {
    if (event.detail === 1) {
      firstTarget = event.target;
    } else if (event.detail > 1 && event.target.closest("button") && event.target !== firstTarget) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  document.addEventListener("click", onClick, { capture: true });
}

const NUMBERS = new Intl.NumberFormat("en");
const SHARES = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 });
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const UNKNOWN = "–";

export function formatCount(number) {
  return number == null ? UNKNOWN : NUMBERS.format(number);
}

export function plural(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatShare(fraction) {
  return SHARES.format(fraction);
}

/** `seconds` are since 1970. The time is in UTC, as the server's hours of usage are. */
export function formatTime(seconds, { withHour = true } = {}) {
  const [date, time] = new Date(1000 * seconds).toISOString().split("T");
  return withHour ? `${date} ${time.slice(0, 5)} UTC` : date;
}

export function formatSize(bytes) {
  if (bytes == null) return UNKNOWN;
  if (bytes < 1024) return `${bytes} B`;
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(bytes) / 10));
  return `${(bytes / 1024 ** power).toFixed(1)} ${UNITS[power]}`;
}
