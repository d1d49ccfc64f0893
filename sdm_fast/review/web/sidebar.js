// The sidebar: the pool's name, and a link to each page.

import { addRenderListener, app, getClassColor, getSortedClasses } from "./app.js";
import { createElement, createIcon, formatCount, formatNumber, setText, updateChildren } from "./dom.js";
import { formatRoute } from "./router.js";
import { VIEW_KINDS } from "./view_titles.js";

/** Return the item that links to a page. `count` is a number, a text or undefined. */
export function createLinkItem(kind, icon, count, title = VIEW_KINDS.get(kind).title, value = "") {
  return { key: formatRoute(kind, value), kind, value, icon, title, count };
}

export function listClassItems() {
  const { counts } = app.state;
  return [
    ...getSortedClasses().map(({ name, count }) => createLinkItem("class", null, count, name, name)),
    createLinkItem("outliers", "outlier", counts.outliers),
    (app.isLive || counts.groups > 0) && createLinkItem("groups", "stack", counts.groups),
  ];
}

function createLink(item) {
  const marker = item.icon ? createIcon(item.icon) : createElement("span.class-marker");
  const title = createElement("span.title", {}, item.title);
  const count = createElement("small");
  return createElement(`a.link-${item.kind}`, { href: item.key, title: item.title }, marker, title, count);
}

function updateLink(link, { kind, value, count, icon }) {
  const { route } = app.page;
  link.ariaCurrent = route.kind === kind && route.value === String(value) ? "page" : null;
  setText(link.lastChild, typeof count === "number" ? (count ? formatNumber(count) : "") : (count ?? ""));
  if (icon) return;
  link.style.setProperty("--class-color", getClassColor(value));
  setText(link.firstChild, app.keysByClass.get(value) ?? "");
}

function createSection({ title }) {
  return createElement("section", {}, title && createElement("h3", {}, title), createElement("div"));
}

/** Build the sidebar. `listSections()` returns `{ title, items }` objects, and is called at each render. */
export function setUpSidebar(listSections) {
  const subtitle = createElement("p");
  const navigation = createElement("nav", { ariaLabel: "Pages" });
  const heading = createElement("h1", { title: app.state.title }, app.state.title);
  const header = createElement("header", {}, heading, subtitle);
  document.getElementById("sidebar").append(header, navigation);
  navigation.onclick = () => document.body.classList.remove("is-menu-open");
  addRenderListener(() => {
    if (!app.page) return;
    setText(subtitle, [formatCount(app.state.counts.all, "image"), app.state.subtitle].filter(Boolean).join(" · "));
    const sections = listSections().map(({ title, items }) => ({ key: title, title, items: items.filter(Boolean) }));
    updateChildren(navigation, sections.filter(({ items }) => items.length), createSection, (section, { items }) => {
      updateChildren(section.lastChild, items, createLink, updateLink);
    });
  });
}

/** Open the page whose link is `step` after the current one. */
export function showAdjacentPage(step) {
  const links = [...document.querySelectorAll("#sidebar nav a")];
  const link = links[links.findIndex((other) => other.ariaCurrent) + step];
  if (!link) return;
  link.scrollIntoView({ block: "nearest" });
  location.hash = link.hash;
}
