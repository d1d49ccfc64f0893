// The text search field.

import { createElement, createIcon } from "./dom.js";
import { navigateTo } from "./router.js";

const searchInput = createElement("input", { type: "search", placeholder: "Describe an image", maxLength: 300 });

export function focusSearch() {
  document.body.classList.add("is-menu-open");
  searchInput.focus();
  searchInput.select();
}

export function createSearchBox() {
  searchInput.ariaLabel = "Search by text";
  searchInput.addEventListener("keydown", (event) => event.key === "Escape" && searchInput.blur());
  const onsubmit = (event) => {
    event.preventDefault();
    searchInput.blur();
    if (searchInput.value.trim()) navigateTo("text", searchInput.value.trim());
  };
  const shortcut = createElement("kbd", {}, "/");
  return createElement("form.search", { role: "search", onsubmit }, createIcon("search"), searchInput, shortcut);
}
