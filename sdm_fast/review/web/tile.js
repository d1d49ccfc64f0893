// A tile displays one image with its label.

import { app, getClassColor } from "./app.js";
import {
  OUTLIER_LABEL,
  createElement,
  createIcon,
  createIconButton,
  formatCount,
  formatLabel,
  formatNumber,
  formatPercent,
} from "./dom.js";
import { createThumbnail } from "./thumbnails.js";

export function createTileElement() {
  return createElement("figure.tile", {}, createElement("div.frame"), createElement("figcaption"));
}

function createLabelText(tile) {
  if (tile.label === null) {
    return createElement("span.muted", {}, tile.rejectedClass ? `not ${tile.rejectedClass}` : tile.name);
  }
  const marker = tile.isLabeled ? createIcon("check") : createElement("span.dot");
  const label = createElement("span.label", {}, marker, createElement("span", {}, formatLabel(tile.label)));
  label.style.setProperty("--class-color", getClassColor(tile.label));
  label.classList.toggle("is-labeled", tile.isLabeled);
  return label;
}

/** Return the elements that state the label of `tile`, and its confidence or the class that contradicts it. */
export function createCaption(tile) {
  const showsConfidence = !tile.isLabeled && ![null, OUTLIER_LABEL].includes(tile.label) && tile.confidence !== null;
  return [
    createLabelText(tile),
    tile.suspectedAs && createElement("span.suspected", {}, `${formatLabel(tile.suspectedAs)}?`),
    showsConfidence && createElement("span.confidence", {}, formatPercent(tile.confidence)),
  ].filter(Boolean);
}

function createStackButton(size, title) {
  return createElement("button.stack", { tabIndex: -1, title }, createIcon("stack"), formatNumber(size));
}

function createChoiceButtons(tile) {
  const createChoice = (text, label) => createElement("button.choice", { tabIndex: -1, label, title: text }, text);
  const keepButton = createChoice(`Keep ${tile.label}`, tile.label);
  return createElement("div.choices", {}, keepButton, createChoice(`It is ${tile.suspectedAs}`, tile.suspectedAs));
}

/** Display `tile` in `element`. With `isGroup`, the tile stands for its outlier cluster. */
export function renderTile(element, tile, { isGroup = false, hasChoices = false } = {}) {
  const signature = JSON.stringify([tile, getClassColor(tile.label)]);
  if (element.signature === signature) return;
  const [frame, caption] = element.children;
  if (element.tile?.image !== tile.image) {
    const stackSize = isGroup ? tile.groupSize : tile.stackSize;
    const enlargeButton = Object.assign(createIconButton("expand", "Enlarge"), { tabIndex: -1 });
    enlargeButton.classList.add("enlarge");
    frame.replaceChildren(createThumbnail(tile), ...(isGroup ? [] : [enlargeButton]));
    if (stackSize > 1) frame.append(createStackButton(stackSize, `Open these ${stackSize} images`));
    element.classList.toggle("is-stack", stackSize > 1);
    element.dataset.image = tile.image;
    element.title = tile.name;
    if (isGroup) caption.textContent = `Group ${tile.group} · ${formatCount(tile.groupSize, "image")}`;
  }
  if (!isGroup) caption.replaceChildren(...createCaption(tile));
  frame.querySelector(".choices")?.remove();
  if (hasChoices && app.isLive && tile.suspectedAs) frame.append(createChoiceButtons(tile));
  Object.assign(element, { tile, signature });
}
