// A scrolling grid that keeps only the visible rows in the DOM.

import { clamp, createElement } from "./dom.js";
import { createTileElement } from "./tile.js";

const GRID_GAP = 8;
const GRID_PADDING = 16;
const CAPTION_HEIGHT = 26;
const OVERSCAN_ROWS = 1;
// Browsers limit an element's height to about 17 million pixels, so a taller grid scrolls at a ratio.
const MAX_SCROLL_HEIGHT = 8_000_000;

export class VirtualGrid {
  #cells = new Map(); // position -> element
  #canvas = createElement("div.grid-canvas");
  #observer = new ResizeObserver(() => this.updateLayout());
  count = 0;
  tileSize = 180;
  columnCount = 1;
  #cellWidth = 0;
  #rowHeight = 1;
  #scrollRatio = 1;

  /** `renderCell(element, position, isVisible)` fills a cell whenever the grid renders. */
  constructor(renderCell) {
    this.renderCell = renderCell;
    this.element = createElement("div.grid", { tabIndex: 0, ariaLabel: "Images" }, this.#canvas);
    this.element.addEventListener("scroll", () => this.render(), { passive: true });
    this.#observer.observe(this.element);
  }

  destroy() {
    this.#observer.disconnect();
  }

  get #offset() {
    return this.element.scrollTop * this.#scrollRatio;
  }

  get firstVisiblePosition() {
    const row = Math.max(0, Math.ceil((this.#offset - GRID_PADDING) / this.#rowHeight - 0.5));
    return Math.min(row * this.columnCount, Math.max(0, this.count - 1));
  }

  get visibleRowCount() {
    return Math.max(1, Math.floor(this.element.clientHeight / this.#rowHeight));
  }

  /** Display `count` new cells, starting with the row of `position`. */
  resetCells(count, position = 0) {
    this.count = count;
    this.#cells.clear();
    this.#canvas.replaceChildren();
    this.updateLayout(position, true);
  }

  /** Fit the columns to the width. If the rows change, `anchor` stays at the top. */
  updateLayout(anchor = this.firstVisiblePosition, mustScroll = false) {
    const { clientWidth, clientHeight } = this.element;
    if (!clientWidth) return;
    const width = clientWidth - 2 * GRID_PADDING + GRID_GAP;
    const previousRowHeight = this.#rowHeight;
    this.columnCount = Math.max(2, Math.round(width / (this.tileSize + GRID_GAP)));
    this.#cellWidth = Math.floor(width / this.columnCount) - GRID_GAP;
    this.#rowHeight = this.#cellWidth + CAPTION_HEIGHT + GRID_GAP;
    const height = Math.ceil(this.count / this.columnCount) * this.#rowHeight + 2 * GRID_PADDING;
    const isScaled = height > MAX_SCROLL_HEIGHT;
    this.#scrollRatio = isScaled ? (height - clientHeight) / (MAX_SCROLL_HEIGHT - clientHeight) : 1;
    this.#canvas.style.height = `${Math.min(height, MAX_SCROLL_HEIGHT)}px`;
    this.#canvas.style.setProperty("--tile-size", `${this.#cellWidth}px`);
    if (mustScroll || this.#rowHeight !== previousRowHeight) {
      this.element.scrollTop = (this.#getRowTop(anchor) - GRID_PADDING) / this.#scrollRatio;
    }
    this.render();
  }

  #getRowTop(position) {
    return GRID_PADDING + Math.floor(position / this.columnCount) * this.#rowHeight;
  }

  /** Scroll by the least amount that shows the whole cell at `position`. */
  scrollToCell(position) {
    const top = this.#getRowTop(position);
    const offset = clamp(this.#offset, top + this.#rowHeight - this.element.clientHeight, top - GRID_PADDING);
    if (offset !== this.#offset) this.element.scrollTop = offset / this.#scrollRatio;
    this.render();
  }

  #addCell(position) {
    const cell = Object.assign(createTileElement(), { position });
    this.#cells.set(position, cell);
    this.#canvas.append(cell);
    return cell;
  }

  render() {
    const { scrollTop, clientHeight } = this.element;
    if (!clientHeight) return;
    const offset = scrollTop * this.#scrollRatio;
    const firstRow = Math.max(0, Math.floor(offset / this.#rowHeight) - OVERSCAN_ROWS);
    const endRow = Math.ceil((offset + clientHeight) / this.#rowHeight) + OVERSCAN_ROWS;
    const [start, end] = [firstRow * this.columnCount, Math.min(endRow * this.columnCount, this.count)];
    for (const [position, cell] of this.#cells) {
      if (position >= start && position < end) continue;
      cell.remove();
      this.#cells.delete(position);
    }
    for (let position = start; position < end; position++) {
      const cell = this.#cells.get(position) ?? this.#addCell(position);
      const x = GRID_PADDING + (position % this.columnCount) * (this.#cellWidth + GRID_GAP);
      const y = this.#getRowTop(position) - offset;
      cell.style.translate = `${x}px ${Math.round(y + scrollTop)}px`;
      const center = y + this.#cellWidth / 2;
      this.renderCell(cell, position, center >= 0 && center <= clientHeight);
    }
  }
}
