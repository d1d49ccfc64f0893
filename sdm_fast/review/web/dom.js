// DOM and formatting utilities. User text only ever becomes a text node or a property, and is never parsed as HTML.

export const OUTLIER_LABEL = "_outlier";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const ICON_PATHS = {
  back: "M15 5l-7 7 7 7",
  chart: "M4 19h16M5 15l4.5-5 4 3L19 6",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  dice: "M5 5h14v14H5zM9 9h.01M15 9h.01M12 12h.01M9 15h.01M15 15h.01",
  directory: "M4 6h6l2 2h8v10H4z",
  expand: "M14 5h5v5M10 19H5v-5M19 5l-5.5 5.5M5 19l5.5-5.5",
  export: "M12 15V4M8 8l4-4 4 4M5 14v5h14v-5",
  forward: "M9 5l7 7-7 7",
  grid: "M5 5h5.5v5.5H5zM13.5 5H19v5.5h-5.5zM5 13.5h5.5V19H5zM13.5 13.5H19V19h-5.5z",
  menu: "M4 7h16M4 12h16M4 17h16",
  outlier: "M12 4l8 8-8 8-8-8z",
  question: "M9 9a3 3 0 1 1 4.5 2.6c-1 .6-1.5 1.2-1.5 2.4M12 18h.01",
  search: "M10.5 5a5.5 5.5 0 1 0 0 11 5.5 5.5 0 0 0 0-11zM15 15l4.5 4.5",
  stack: "M5 9h10v10H5zM9 5h10v10",
  tag: "M4 4h8l8 8-8 8-8-8zM8.5 8.5h.01",
  warning: "M12 5l8 14H4zM12 11v3M12 16.5h.01",
};

/** Create an element from "tag.class.class", with DOM `properties`. Falsy children are omitted. */
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function createIcon(name) {
  const path = createSvgElement("path", { d: ICON_PATHS[name] });
  return createSvgElement("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, path);
}

/** Create a button that shows its keyboard shortcut `key`. */
export function createButton(text, key, onclick, className = "") {
  const shortcut = key && createElement("kbd", {}, key);
  return createElement("button", { type: "button", className, onclick }, createElement("span", {}, text), shortcut);
}

export function createIconButton(icon, title, onclick) {
  return createElement("button.icon-button", { type: "button", title, ariaLabel: title, onclick }, createIcon(icon));
}

/** Show a modal dialog, which is removed when it closes. A click on the backdrop closes it. */
export function showDialog(className, title, ...children) {
  const closeButton = createIconButton("close", "Close", () => dialog.close());
  const header = createElement("header", {}, createElement("h2", {}, title), closeButton);
  const body = createElement("div", {}, header, ...children);
  const dialog = createElement(`dialog.${className}`, { ariaLabel: title, onclose: () => dialog.remove() }, body);
  dialog.addEventListener("mousedown", (event) => event.target === dialog && dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Make the children of `parent` match `items` by their `key`. Reusing elements keeps the focus and pending clicks. */
export function updateChildren(parent, items, createChild, updateChild) {
  const existing = new Map([...parent.children].map((child) => [child.itemKey, child]));
  const children = items.map((item) => {
    const child = existing.get(item.key) ?? Object.assign(createChild(item), { itemKey: item.key });
    updateChild(child, item);
    return child;
  });
  const isUnchanged = children.length === existing.size && children.every((child, i) => child === parent.children[i]);
  if (!isUnchanged) parent.replaceChildren(...children);
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatLabel = (label) => (label === OUTLIER_LABEL ? "outlier" : label);
