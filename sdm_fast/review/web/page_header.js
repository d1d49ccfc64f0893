// The bar at the top of each page.

import { createElement, createIconButton, setText } from "./dom.js";

export class PageHeader {
  #title = createElement("h2");
  #hint = createElement("p");
  controls = createElement("div.controls");

  constructor({ hasBackButton = false } = {}) {
    const menuButton = createIconButton("menu", "Menu", () => document.body.classList.toggle("is-menu-open"));
    menuButton.classList.add("menu-button");
    const backButton = hasBackButton && createIconButton("back", "Back", () => history.back());
    const heading = createElement("div.heading", {}, this.#title, this.#hint);
    this.element = createElement("header.page-header", {}, menuButton, backButton, heading, this.controls);
  }

  setHeading(title, hint = "") {
    setText(this.#title, title);
    setText(this.#hint, hint);
  }
}
