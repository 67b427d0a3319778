// One buffer as a grid of numbers. Further axes stand side by side, as sheets.

import { element } from "./syntax.js";
import { NOTHING, product } from "./watch_trace.js";
import { coordinates, holding, spelled } from "./watch_words.js";

const CELL_DIGITS = 2;
const MOST_WRITTEN_OUT = 600; // elements; a larger tensor is drawn as colours until its numbers are asked for
const WIDEST_ROW = 16;
const WIDEST_REGISTERS = 8;
const MOST_SHEETS = 16; // of a large tensor; beyond that, its last axes share a row
const LABEL_COLUMNS = 4; // that each subscript in the label of such a sheet is wide

// How many axes pick the sheet, and how many columns it has. A row that is too long is folded into a sheet.
function layoutOf({ shape, scope }, isLarge) {
  const [across, down] = [...shape.keys()].filter((axis) => shape[axis] > 1).reverse();
  const length = shape[across] ?? 1;
  if (scope === "local")
    return { outer: 0, columns: Math.min(product(shape) > 16 ? Infinity : length, WIDEST_REGISTERS) };
  if (down === undefined) return { outer: 0, columns: Math.min(length, isLarge ? 4 * WIDEST_ROW : WIDEST_ROW) };
  if (isLarge) {
    let outer = down;
    const columns = () => product(shape.slice(outer + 1));
    while (product(shape.slice(0, outer)) > MOST_SHEETS || columns() < LABEL_COLUMNS * outer) outer--;
    return { outer, columns: columns() };
  }
  return length <= WIDEST_ROW + 4 ? { outer: down, columns: length } : { outer: across, columns: WIDEST_ROW };
}

export class Grid {
  constructor(trace, number) {
    const holder = trace.holders[number];
    const size = product(holder.shape);
    const numbers = [...new Set(trace.number.filter((_, value) => trace.holder[value] === number))];
    this.trace = trace;
    this.isLarge = holder.scope !== "local" && (size > MOST_WRITTEN_OUT || (trace.usesTensorCores && size >= 256));
    this.largest = numbers.filter(Number.isFinite).reduce((most, each) => Math.max(most, Math.abs(each)), 0);
    this.cells = Array.from({ length: size }, (_, offset) =>
      Object.assign(element("i", ""), { offset, holder: number }),
    );

    const { outer, columns } = layoutOf(holder, this.isLarge);
    const perSheet = product(holder.shape.slice(outer));
    const characters = numbers.reduce((most, each) => Math.max(most, spelled(each, CELL_DIGITS).length), 1);
    this.sheets = element("div", "sheets");
    this.sheets.style.cssText = `--columns: ${columns}; --rows: ${Math.ceil(perSheet / columns)}; --characters: ${characters}`;
    for (let start = 0; start < size; start += perSheet) {
      const sheet = this.sheets.appendChild(holding("div", "cells", ...this.cells.slice(start, start + perSheet)));
      if (perSheet < size) sheet.dataset.label = `[${coordinates(start, holder.shape).slice(0, outer).join(", ")}]`;
    }
    const about = [holder.role, size > 1 && holder.shape.join(" × ")].filter(Boolean).join(", ");
    const caption = holding("figcaption", "", element("b", "", holder.name), element("span", "", about));
    this.root = holding("figure", this.isLarge ? "large" : "", caption, this.sheets);
    Object.assign(this.root, { tabIndex: 0, ariaLabel: holder.name, onkeydown: (event) => this.walk(event, columns) });
    this.cursor = 0;
    this.cells[0]?.toggleAttribute("data-cursor");
  }

  walk(event, columns) {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Enter: 0 }[event.key];
    if (step === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    if (!this.cells[this.cursor + step]) return;
    this.cells[this.cursor].toggleAttribute("data-cursor");
    this.cells[(this.cursor += step)].toggleAttribute("data-cursor");
    if (step) this.reveal(this.cells[this.cursor]);
    else this.cells[this.cursor].click();
  }

  // Only the cells that differ are touched, so that playing stays smooth.
  draw(values, marksOf) {
    values.forEach((value, offset) => {
      const [cell, marks, number] = [this.cells[offset], marksOf(value, offset), this.trace.number[value]];
      if (cell.marks !== marks) cell.className = cell.marks = marks;
      if (cell.held === value) return;
      cell.held = value;
      cell.textContent = value === NOTHING ? "" : spelled(number, CELL_DIGITS);
      if (this.isLarge) cell.style.setProperty("--depth", Math.min(Math.abs(number) / this.largest, 1) || 0);
    });
  }

  isInView(cell) {
    const [box, place] = [this.sheets.getBoundingClientRect(), cell.getBoundingClientRect()];
    return place.top >= box.top && place.bottom <= box.bottom && place.left >= box.left && place.right <= box.right;
  }

  reveal(cell) {
    if (this.isInView(cell)) return;
    const [box, place] = [this.sheets.getBoundingClientRect(), cell.getBoundingClientRect()];
    this.sheets.scrollBy(place.left - box.left - box.width / 3, place.top - box.top - box.height / 3);
  }
}
