// The tiles of an open view, which are fetched in pages as they are displayed.

import { app } from "./app.js";

const TILES_PER_PAGE = 120;
const MAX_CACHED_PAGES = 40;
const MAX_CONCURRENT_PAGES = 2; // A fast scroll passes most pages before they arrive.

export class TileList {
  #pages = new Map(); // page index -> { tiles, generation }
  #requests = new Map(); // page index -> promise
  #generation = 0;

  /** `onLoad` runs when a page has arrived, and `onError` when a request has failed. */
  constructor(view, onLoad, onError) {
    Object.assign(this, { view, count: view.count, onLoad, onError });
  }

  /** Return the cached tile at `position`, which may be outdated or undefined, and request the current one. */
  getTile(position) {
    const pageIndex = Math.floor(position / TILES_PER_PAGE);
    const page = this.#pages.get(pageIndex);
    const isCurrent = page?.generation === this.#generation;
    if (!isCurrent && this.#requests.size < MAX_CONCURRENT_PAGES) this.#requestPage(pageIndex);
    return page?.tiles[position % TILES_PER_PAGE];
  }

  invalidatePages() {
    this.#generation++;
  }

  #requestPage(pageIndex) {
    if (this.#requests.has(pageIndex)) return;
    const generation = this.#generation;
    const storePage = (tiles) => {
      this.#requests.delete(pageIndex);
      this.#pages.delete(pageIndex);
      this.#pages.set(pageIndex, { tiles, generation });
      if (this.#pages.size > MAX_CACHED_PAGES) this.#pages.delete(this.#pages.keys().next().value);
      this.onLoad();
    };
    const reportError = (error) => {
      this.#requests.delete(pageIndex);
      this.onError(error);
    };
    const request = app.source.getTiles(this.view, pageIndex * TILES_PER_PAGE, TILES_PER_PAGE);
    this.#requests.set(pageIndex, request.then(storePage, reportError));
  }
}
