// Text reaches the page through `textContent` alone, so names and answers never become markup.

export const $ = (selector, within = document) => within.querySelector(selector);

export const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);

/** Leaves equal text alone, so that a refresh does not undo a selection. */
export function show(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Likewise for children, one of which may have the focus. */
export function arrange(parent, children) {
  const now = parent.children;
  if (now.length === children.length && children.every((child, i) => child === now[i])) return;
  const focused = document.activeElement;
  parent.replaceChildren(...children);
  if (parent.contains(focused)) focused.focus({ preventScroll: true });
}

const numbers = new Intl.NumberFormat("en");
export const count = (number) => (number == null ? "–" : numbers.format(number));

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
