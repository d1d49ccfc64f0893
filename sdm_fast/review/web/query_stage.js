// Displays the images of one suggestion as large as they fit, and lets the user exclude some of them.

import { renderApp } from "./app.js";
import { clamp, createElement } from "./dom.js";
import { createTileElement, renderTile } from "./tile.js";
import { createFullImage, openViewer } from "./viewer.js";

const STAGE_GAP = 8;

export class QueryStage {
  #observer = new ResizeObserver(() => this.#updateLayout());
  #columnCount = 1;
  #cursor = null;
  tiles = [];
  excludedPositions = new Set();

  constructor() {
    this.element = createElement("div.stage");
    this.#observer.observe(this.element);
  }

  destroy() {
    this.#observer.disconnect();
  }

  getIncludedTiles() {
    return this.tiles.filter((_, position) => !this.excludedPositions.has(position));
  }

  showTiles(tiles, excludedPositions = new Set()) {
    Object.assign(this, { tiles, excludedPositions });
    this.#cursor = null;
    this.element.replaceChildren(...tiles.map((tile, position) => this.#createCell(tile, position)));
    this.element.classList.toggle("is-single", tiles.length === 1);
    this.#updateLayout();
    this.#render();
  }

  #createCell(tile, position) {
    const cell = createTileElement();
    renderTile(cell, tile);
    if (this.tiles.length === 1) cell.firstChild.firstChild.replaceWith(createFullImage(tile));
    cell.onclick = (event) => {
      if (event.target.closest("button") || this.tiles.length === 1) this.#enlargeTile(position);
      else this.#toggleTile(position);
    };
    return cell;
  }

  /** Choose the number of columns that gives the largest square cells. */
  #updateLayout() {
    const { clientWidth: width, clientHeight: height } = this.element;
    const count = Math.max(1, this.tiles.length);
    const getSize = (columns) =>
      Math.min((width + STAGE_GAP) / columns, (height + STAGE_GAP) / Math.ceil(count / columns)) - STAGE_GAP;
    const candidates = Array.from({ length: count }, (_, index) => index + 1);
    this.#columnCount = candidates.reduce((best, columns) => (getSize(columns) > getSize(best) ? columns : best));
    this.element.style.setProperty("--tile-size", `${Math.floor(getSize(this.#columnCount))}px`);
    this.element.style.setProperty("--column-count", this.#columnCount);
  }

  #render() {
    [...this.element.children].forEach((cell, position) => {
      cell.classList.toggle("is-excluded", this.excludedPositions.has(position));
      cell.classList.toggle("is-cursor", position === this.#cursor && this.tiles.length > 1);
    });
    renderApp();
  }

  #toggleTile(position) {
    if (position === null || this.tiles.length === 1) return;
    if (!this.excludedPositions.delete(position)) this.excludedPositions.add(position);
    this.#render();
  }

  #moveCursorTo(position) {
    this.#cursor = clamp(position, 0, this.tiles.length - 1);
    this.#render();
  }

  #enlargeTile(position) {
    const { tiles } = this;
    if (!tiles.length) return;
    openViewer({ count: tiles.length, getTile: (at) => tiles[at] }, position, (at) => this.#moveCursorTo(at));
  }

  getKeys() {
    const moveBy = (step) => () => this.#moveCursorTo(this.#cursor === null ? 0 : this.#cursor + step);
    return {
      arrowleft: moveBy(-1),
      arrowright: moveBy(1),
      arrowup: moveBy(-this.#columnCount),
      arrowdown: moveBy(this.#columnCount),
      " ": () => this.#toggleTile(this.#cursor),
      enter: () => this.#enlargeTile(this.#cursor ?? 0),
      a: () => this.showTiles(this.tiles),
    };
  }
}
