// A grid page whose images can be labeled, and whose class can be renamed.

import { createButton, formatLabel } from "./dom.js";
import { submitEdit } from "./edits.js";
import { GridPage } from "./grid_page.js";
import { saveLabels } from "./labeling.js";
import { refreshState } from "./live_source.js";
import { openPicker } from "./picker.js";
import { formatRoute } from "./router.js";
import { closeViewer, getViewerTile, isViewerOpen, moveViewer } from "./viewer.js";

export class EditableGridPage extends GridPage {
  constructor(route) {
    super(route);
    const selectButton = createButton("Select all seen", "A", () => this.getKeys().a(), "optional");
    const renameButton = createButton("Rename or merge", "E", () => this.#renameClass());
    if (this.isSelectable) this.header.refreshButton.after(selectButton);
    if (route.kind === "class") this.header.refreshButton.after(renameButton);
  }

  #renameClass() {
    const oldName = this.route.value;
    const onPick = async (newName) => {
      const formatStatus = () => `Saved: ${oldName} is now ${formatLabel(newName)}`;
      if (!(await submitEdit("rename_class", { old_name: oldName, new_name: newName }, formatStatus))) return;
      await refreshState();
      location.replace(newName === formatLabel(newName) ? formatRoute("class", newName) : formatRoute("outliers"));
    };
    openPicker({ title: `Rename ${oldName}, or merge it into another class`, renamedClass: oldName, onPick });
  }

  getKeys() {
    return { ...super.getKeys(), ...(this.route.kind === "class" && { e: () => this.#renameClass() }) };
  }

  getTargets() {
    if (isViewerOpen()) return [getViewerTile()].filter(Boolean);
    return this.isSelectable ? this.selection.getTargetPositions().map((at) => this.selection.seenTiles.get(at)) : [];
  }

  getHint() {
    if (!this.isSelectable) return "Open a group to name it";
    const count = this.selection.positions.size;
    return count ? `${count} selected` : "";
  }

  #saveLabels(labels, onUndo) {
    const isSuspect = this.route.kind === "errors";
    return saveLabels(labels, { view: this.list.view.id, confirm: isSuspect }, onUndo);
  }

  onChoice(tile, label) {
    this.#saveLabels([[tile.image, label]]);
  }

  /** Save the labels and advance the cursor, so that each key press labels one image. */
  async submitLabels(labels) {
    const { selection } = this;
    const { cursor } = selection;
    const positions = isViewerOpen() ? new Set() : selection.positions;
    const restoreTargets = () => {
      if (this.selection !== selection) return; // The view has been refreshed.
      if (isViewerOpen()) positions.size ? closeViewer() : moveViewer(cursor - selection.cursor);
      selection.positions = positions;
      if (cursor !== null) this.moveCursorTo(cursor);
      this.render();
    };
    const request = this.#saveLabels(labels, restoreTargets);
    if (isViewerOpen()) moveViewer(1);
    else if (positions.size) selection.positions = new Set();
    else if (labels[0][1] !== null) this.moveCursorTo(cursor + 1);
    this.render();
    if (!(await request)) restoreTargets();
  }
}
