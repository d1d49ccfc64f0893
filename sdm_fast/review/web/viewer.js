// The viewer shows one image at full resolution, over the page.

import { app, renderApp } from "./app.js";
import { clamp, createElement, createIconButton, formatNumber } from "./dom.js";
import { createCaption } from "./tile.js";

let viewer = null; // { sequence, position, onMove, tile, element, stage, details } while it is open

export const isViewerOpen = () => viewer !== null;

/** Return the tile on display, or undefined while it is loading. */
export const getViewerTile = () => viewer?.tile;

/** Toggle between fitting the image and its actual size, which is centered on the clicked point. */
function toggleZoom(event) {
  const { stage } = viewer;
  const { left, top, width, height } = stage.getBoundingClientRect();
  stage.classList.toggle("is-zoomed");
  stage.scrollLeft = ((event.clientX - left) / width) * stage.scrollWidth - width / 2;
  stage.scrollTop = ((event.clientY - top) / height) * stage.scrollHeight - height / 2;
}

/** Return an element that shows the thumbnail of `tile` at once, and its original when that has been decoded. */
export function createFullImage(tile) {
  const thumbnailUrl = app.source.getThumbnailUrl(tile.image);
  if (!thumbnailUrl) return createElement("span.placeholder", {}, tile.name);
  const preview = createElement("img", { src: thumbnailUrl, alt: tile.name, draggable: false });
  const originalUrl = app.source.getOriginalUrl(tile.image);
  if (originalUrl) {
    const original = createElement("img.original", { src: originalUrl, alt: tile.name, draggable: false });
    original.decode().then(() => preview.replaceWith(original), () => {});
  }
  return preview;
}

function createViewerLinks(tile) {
  if (!app.isLive) return [];
  const createLink = (href, ...children) => createElement("a.button", { href }, ...children);
  return [
    tile.stackSize > 1 && createLink(`#burst/${tile.image}`, "Its burst"),
    tile.directory && createLink(`#directory/${tile.directory}`, "Its directory"),
    createLink(`#similar/${tile.image}`, "More like this", createElement("kbd", {}, "M")),
  ].filter(Boolean);
}

export function renderViewer() {
  if (!viewer) return;
  const tile = viewer.sequence.getTile(viewer.position);
  const previousTile = viewer.tile;
  viewer.tile = tile;
  if (tile && JSON.stringify(tile) === JSON.stringify(previousTile)) return;
  if (tile?.image !== previousTile?.image) {
    viewer.stage.classList.remove("is-zoomed");
    viewer.stage.replaceChildren(...(tile ? [createFullImage(tile)] : []));
  }
  if (!tile) return;
  const position = `${formatNumber(viewer.position + 1)} of ${formatNumber(viewer.sequence.count)}`;
  const score = tile.score !== null && !tile.isLabeled && `score ${tile.score.toFixed(2)}`;
  const facts = [tile.label !== null && tile.name, score, position].filter(Boolean).join(" · ");
  const caption = createElement("div.viewer-caption", {}, ...createCaption(tile));
  viewer.details.replaceChildren(caption, createElement("p", {}, facts), ...createViewerLinks(tile));
}

export function moveViewer(step) {
  if (!viewer) return;
  viewer.position = clamp(viewer.position + step, 0, viewer.sequence.count - 1);
  renderViewer();
  viewer.onMove(viewer.position);
  renderApp();
}

/** Show the tile at `position` of `sequence`, which has `count` and `getTile`. `onMove` receives each position. */
export function openViewer(sequence, position, onMove = () => {}) {
  closeViewer();
  const stage = createElement("div.viewer-stage", { onclick: toggleZoom });
  const details = createElement("div.viewer-details");
  const header = createElement("header", {}, details, createIconButton("close", "Close", closeViewer));
  const previousButton = createIconButton("back", "Previous image", () => moveViewer(-1));
  const nextButton = createIconButton("forward", "Next image", () => moveViewer(1));
  const element = createElement("div.viewer", { role: "dialog", ariaLabel: "Enlarged image" });
  element.append(header, stage, previousButton, nextButton);
  viewer = { sequence, position, onMove, element, stage, details };
  document.getElementById("content").append(element);
  moveViewer(0);
}

export function closeViewer() {
  if (!viewer) return;
  viewer.element.remove();
  viewer = null;
  renderApp();
}

export const VIEWER_KEYS = {
  arrowleft: () => moveViewer(-1),
  arrowright: () => moveViewer(1),
  enter: closeViewer,
  escape: closeViewer,
};
