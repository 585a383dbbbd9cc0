// The plain tables of the views: their rows, their buttons, and paging through long ones.

import { $, create, formatCount, setText } from "./dom.js";

const PAGE_SIZE = 25;

/**
 * Fills a table's body, or another `part`. A row is a list of cells, each a text, a node or a list
 * of those. A cell takes its column's class, and its title as the label that a phone shows.
 */
export function fillTable(table, rows, part = table.tBodies[0]) {
  const columns = table.tHead.rows[0].cells;
  const makeCell = (content, index) => {
    const cell = create(index === 0 ? "th" : "td", {}, ...[content].flat());
    cell.className = columns[index].className;
    if (index === 0) cell.scope = "row";
    else cell.dataset.label = columns[index].textContent;
    return cell;
  };
  const focusedLabel = part.contains(document.activeElement) && document.activeElement.ariaLabel;
  part.replaceChildren(...rows.map((cells) => create("tr", {}, ...cells.map(makeCell))));
  if (focusedLabel) {
    const buttons = [...part.querySelectorAll("button")];
    const successor = buttons.find((button) => button.ariaLabel === focusedLabel);
    (successor ?? $("h2", table.closest(".view, dialog"))).focus({ preventScroll: true });
  }
}

/** A button that ignores clicks until `onClick` has ended. `subject` tells it from its like. */
export function rowButton(text, subject, onClick, className = "") {
  const button = create("button", { type: "button", ariaLabel: `${text} ${subject}`, className }, text);
  button.onclick = async (event) => {
    if (button.ariaDisabled || event.detail > 1) return;
    button.ariaDisabled = "true";
    try {
      await onClick();
    } finally {
      button.ariaDisabled = null;
    }
  };
  return button;
}

/** A table that shows its items a page at a time. `cellsOf` gives an item's row. */
export class PagedTable {
  #items = [];
  #page = 0;
  #range = create("span", { className: "muted small" });
  #previous = create("button", { className: "end", onclick: () => this.#turn(-1) }, "Previous");
  #next = create("button", { onclick: () => this.#turn(1) }, "Next");
  #controls = create("div", { className: "row", hidden: true });

  constructor(table, cellsOf) {
    this.table = table;
    this.cellsOf = cellsOf;
    this.#controls.append(this.#range, this.#previous, this.#next);
    table.closest(".scroll").after(this.#controls);
  }

  show(items, { keepPage = false } = {}) {
    this.#items = items;
    if (!keepPage) this.#page = 0;
    this.#turn(0);
  }

  #turn(pages) {
    const count = this.#items.length;
    const lastPage = Math.max(0, Math.ceil(count / PAGE_SIZE) - 1);
    this.#page = Math.min(this.#page + pages, lastPage);
    const start = this.#page * PAGE_SIZE;
    const items = this.#items.slice(start, start + PAGE_SIZE);
    fillTable(this.table, items.map(this.cellsOf));
    this.table.hidden = count === 0;
    const range = `${formatCount(start + 1)}–${formatCount(start + items.length)}`;
    setText(this.#range, `${range} of ${formatCount(count)}`);
    this.#controls.hidden = lastPage === 0;
    this.#previous.disabled = this.#page === 0;
    this.#next.disabled = this.#page === lastPage;
  }
}
