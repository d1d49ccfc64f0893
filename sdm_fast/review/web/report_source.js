// The data source of the static report, which reads the JSON in the document.

const reportData = JSON.parse(document.getElementById("data").textContent);

function getCertainty({ label, score, confidence, isLabeled }) {
  if (isLabeled) return undefined;
  return label === "_outlier" ? 1 - score : confidence;
}

function compareTiles(order) {
  if (order === "name") return (first, second) => first.name.localeCompare(second.name, "en", { numeric: true });
  const sign = order === "uncertain" ? 1 : -1;
  const getKey = (tile) => sign * (getCertainty(tile) ?? 2 * sign); // Labeled images come last.
  return (first, second) => getKey(first) - getKey(second);
}

export const reportSource = {
  state: reportData.state,
  hasThumbnails: Object.keys(reportData.thumbnails).length > 0,

  async openView({ kind, value, order }) {
    const { images, total } = reportData.views[value === "" ? kind : `${kind}:${value}`] ?? { images: [], total: 0 };
    const tiles = images.map((image) => reportData.tiles[image]);
    if (["all", "class", "outliers"].includes(kind)) tiles.sort(compareTiles(order));
    return { tiles, count: tiles.length, total };
  },

  getTiles: async (view, start, count) => view.tiles.slice(start, start + count),
  getThumbnailUrl: (image) => reportData.thumbnails[image],
  getOriginalUrl: () => undefined,
};
