// Maps the URL fragment `#kind/value` to a page.

import { app, renderApp } from "./app.js";
import { closeViewer } from "./viewer.js";

export function formatRoute(kind, value = "") {
  return value === "" ? `#${kind}` : `#${kind}/${encodeURIComponent(String(value).toWellFormed())}`;
}

export function navigateTo(kind, value) {
  location.hash = formatRoute(kind, value);
}

function parseRoute(defaultKind) {
  const [kind, value = ""] = location.hash.slice(1).split("/");
  try {
    return { kind: kind || defaultKind, value: decodeURIComponent(value) };
  } catch {
    return { kind: defaultKind, value: "" };
  }
}

/** Show `createPage(route)` now and after each navigation. It returns undefined for an unknown route. */
export function startRouter(defaultKind, createPage) {
  function showPage() {
    closeViewer();
    app.page?.destroy?.();
    const route = parseRoute(defaultKind);
    app.page = createPage(route) ?? createPage({ kind: defaultKind, value: "" });
    document.getElementById("content").replaceChildren(app.page.element);
    document.body.classList.remove("is-menu-open");
    renderApp();
  }
  addEventListener("hashchange", showPage);
  showPage();
}
