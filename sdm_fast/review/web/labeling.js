// The labeling actions. They apply to the tiles that the page's `getTargets` returns, through its `submitLabels`.

import { app } from "./app.js";
import { OUTLIER_LABEL, formatCount, formatLabel } from "./dom.js";
import { submitEdit } from "./edits.js";
import { openPicker } from "./picker.js";
import { navigateTo } from "./router.js";

export const getTargetTiles = () => app.page.getTargets?.() ?? [];
export const getConfirmableTiles = () => getTargetTiles().filter((tile) => tile.label !== null);
export const getClearableTiles = () => getTargetTiles().filter((tile) => tile.isLabeled || tile.rejectedClass);

function applyLabels(tiles, getLabel) {
  if (tiles.length) app.page.submitLabels(tiles.map((tile) => [tile.image, getLabel(tile)]));
}

export const assignLabel = (label) => applyLabels(getTargetTiles(), () => label);
export const assignOutlier = () => assignLabel(OUTLIER_LABEL);
export const confirmLabels = () => applyLabels(getConfirmableTiles(), (tile) => tile.label);
export const clearLabels = () => applyLabels(getClearableTiles(), () => null);

export function pickClass() {
  const tiles = getTargetTiles();
  if (!tiles.length) return;
  const title = tiles.length === 1 ? "Name this image" : `Name these ${tiles.length} images`;
  openPicker({ title, onPick: (label) => applyLabels(tiles, () => label) });
}

export function showSimilarImages() {
  const [tile] = getTargetTiles();
  if (tile) navigateTo("similar", tile.image);
}

/** Save `labels`, which are [image, label] pairs, with the other fields of `SetLabels` in `parameters`. */
export function saveLabels(labels, parameters, onUndo) {
  const names = new Set(labels.map(([, label]) => label));
  const result = names.has(null) ? "cleared" : names.size > 1 ? "confirmed" : `as ${formatLabel([...names][0])}`;
  const formatStatus = (count) => `Saved ${formatCount(count || labels.length, "image")} ${result}`;
  return submitEdit("set_labels", { labels, ...parameters }, formatStatus, onUndo);
}
