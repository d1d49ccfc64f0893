// A page that displays one view as a grid. Its tiles keep their positions until the user refreshes it.

import { app, renderApp } from "./app.js";
import { clamp, createElement } from "./dom.js";
import { GridHeader } from "./grid_header.js";
import { navigateTo } from "./router.js";
import { GridSelection } from "./selection.js";
import { renderTile } from "./tile.js";
import { TileList } from "./tile_list.js";
import { VIEW_KINDS } from "./view_titles.js";
import { openViewer, renderViewer } from "./viewer.js";
import { VirtualGrid } from "./virtual_grid.js";

const VIEW_EXPIRED_STATUS = 410;
const gridPreferences = { tileSize: 180, orders: new Map() };
let parentGrid = null; // the grid that a detail view was opened from, which Back restores unchanged

export class GridPage {
  #message = createElement("p.empty", { hidden: true });
  #requestCount = 0;
  selection = new GridSelection();
  list = null;

  constructor(route) {
    this.route = route;
    this.kind = VIEW_KINDS.get(route.kind);
    this.order = this.kind.fixedOrder ?? gridPreferences.orders.get(route.kind) ?? this.kind.order ?? "name";
    this.grid = new VirtualGrid((cell, position, isVisible) => this.#renderCell(cell, position, isVisible));
    this.grid.tileSize = gridPreferences.tileSize;
    this.grid.element.onclick = (event) => this.#handleClick(event);
    this.grid.element.ondblclick = (event) => this.openTile(event.target.closest(".tile")?.position);
    this.header = new GridHeader(this);
    const { element: header, directories } = this.header;
    this.element = createElement("section.page", {}, header, directories, this.#message, this.grid.element);
    const isReturning = parentGrid?.route.kind === route.kind && parentGrid.route.value === route.value;
    if (isReturning) queueMicrotask(this.#showView.bind(this, parentGrid));
    else this.openView();
    if (!this.kind.isDetail) parentGrid = null;
  }

  destroy() {
    const opensDetail = VIEW_KINDS.get(location.hash.slice(1).split("/")[0])?.isDetail;
    if (this.list && opensDetail && !this.kind.isDetail) {
      const { route, selection, openedState } = this;
      parentGrid = { route, selection, openedState, view: this.list.view, position: this.grid.firstVisiblePosition };
    }
    this.grid.destroy();
  }

  /** Fetch the current order of the view, and show it from `position`. */
  async openView(position = 0) {
    const requestNumber = ++this.#requestCount;
    const openedState = app.state;
    this.element.ariaBusy = true;
    try {
      const view = await app.source.openView({ ...this.route, order: this.order });
      if (requestNumber !== this.#requestCount) return;
      this.#showView({ view, position, openedState, selection: new GridSelection() });
    } catch (error) {
      Object.assign(this.#message, { textContent: error.message, hidden: false });
    } finally {
      this.element.ariaBusy = false;
    }
  }

  #showView({ view, position, openedState, selection }) {
    const handleError = (error) => {
      if (error.status === VIEW_EXPIRED_STATUS) this.openView(this.grid.firstVisiblePosition);
    };
    Object.assign(this, { openedState, selection, list: new TileList(view, () => this.render(), handleError) });
    const emptyText = view.total ? "The report omits these images." : (this.kind.empty ?? "There are no images.");
    Object.assign(this.#message, { textContent: emptyText, hidden: view.count > 0 });
    this.header.renderView(view);
    this.grid.resetCells(view.count, position);
    this.refreshTiles();
  }

  setOrder(order) {
    this.order = order;
    gridPreferences.orders.set(this.route.kind, order);
    this.grid.element.focus();
    this.openView();
  }

  setTileSize(size) {
    this.grid.tileSize = gridPreferences.tileSize = size;
    this.grid.updateLayout();
  }

  #isOrderOutdated() {
    const [before, now] = [this.openedState, app.state];
    if (before.progress?.hasBursts !== now.progress?.hasBursts) return true;
    const isFixed = this.order === "name" && ["all", "directory", "burst", "similar", "text"].includes(this.route.kind);
    return !isFixed && before.revision !== now.revision;
  }

  /** Update the captions in place, after the labels or the model have changed. */
  refreshTiles() {
    if (!this.list) return;
    this.header.refreshButton.hidden = !this.#isOrderOutdated();
    this.list.invalidatePages();
    this.render();
  }

  render() {
    this.grid.render();
    renderViewer();
    renderApp();
  }

  #renderCell(cell, position, isVisible) {
    const { seenTiles, positions, cursor } = this.selection;
    const tile = this.list.getTile(position);
    const { kind } = this.route;
    if (tile) renderTile(cell, tile, { isGroup: kind === "groups", hasChoices: kind === "errors" });
    if (tile && (isVisible || seenTiles.has(position))) seenTiles.set(position, tile);
    cell.classList.toggle("is-selected", positions.has(position));
    cell.classList.toggle("is-cursor", position === cursor);
  }

  /** Open a group or a burst, or else enlarge the image. */
  openTile(position, { opensBurst = true } = {}) {
    const tile = Number.isInteger(position) && this.list.getTile(position);
    if (!tile) return;
    if (this.route.kind === "groups") navigateTo("group", tile.image);
    else if (opensBurst && tile.stackSize > 1) navigateTo("burst", tile.image);
    else openViewer(this.list, position, (viewed) => this.moveCursorTo(viewed));
  }

  #handleClick(event) {
    const cell = event.target.closest(".tile");
    const button = event.target.closest("button");
    if (!cell?.tile) return;
    const { selection } = this;
    selection.cursor = null;
    selection.seenTiles.set(cell.position, cell.tile);
    if (button?.matches(".choice")) this.onChoice?.(cell.tile, button.label);
    else if (button || !this.isSelectable) this.openTile(cell.position, { opensBurst: !button?.matches(".enlarge") });
    else if (event.shiftKey && selection.anchor !== null) selection.selectRange(selection.anchor, cell.position);
    else selection.togglePosition(cell.position);
    this.render();
  }

  get isSelectable() {
    return app.isLive && this.route.kind !== "groups";
  }

  moveCursorTo(position) {
    this.selection.cursor = this.selection.anchor = clamp(position, 0, this.grid.count - 1);
    this.grid.scrollToCell(this.selection.cursor);
    renderApp();
  }

  #moveCursorBy(step, extendsSelection) {
    if (!this.grid.count) return;
    const start = this.selection.cursor ?? this.selection.anchor;
    this.moveCursorTo(start === null ? this.grid.firstVisiblePosition : start + step);
    if (extendsSelection && this.isSelectable) this.selection.selectRange(start ?? 0, this.selection.cursor);
    this.render();
  }

  updateSelection(update) {
    if (this.isSelectable) update(this.selection);
    this.render();
  }

  #handleEscape() {
    if (this.kind.isDetail && !this.selection.positions.size) history.back();
    this.selection.clearStep();
    this.render();
  }

  getKeys() {
    const { columnCount, visibleRowCount, count } = this.grid;
    const moveBy = (step) => (event) => this.#moveCursorBy(step, event.shiftKey);
    return {
      arrowleft: moveBy(-1),
      arrowright: moveBy(1),
      arrowup: moveBy(-columnCount),
      arrowdown: moveBy(columnCount),
      pageup: moveBy(-columnCount * visibleRowCount),
      pagedown: moveBy(columnCount * visibleRowCount),
      home: () => count && this.moveCursorTo(0),
      end: () => count && this.moveCursorTo(count - 1),
      enter: () => this.openTile(this.selection.cursor ?? this.selection.anchor),
      " ": () => this.updateSelection((selection) => selection.togglePosition(selection.cursor)),
      a: () => this.updateSelection((selection) => selection.selectSeen()),
      r: () => this.openView(),
      escape: () => this.#handleEscape(),
    };
  }
}
