// The heading and the controls of a grid page.

import { app } from "./app.js";
import { createButton, createElement, createIcon, formatCount, formatNumber } from "./dom.js";
import { PageHeader } from "./page_header.js";
import { formatRoute } from "./router.js";
import { ORDER_NAMES } from "./view_titles.js";

function formatViewSize(route, view) {
  const size = formatCount(view.total, route.kind === "groups" ? "group" : "image");
  return !app.isLive && view.count < view.total ? `${formatNumber(view.count)} of ${size}` : size;
}

export class GridHeader extends PageHeader {
  directories = createElement("nav.directories", { ariaLabel: "Subdirectories" });

  constructor(page) {
    super({ hasBackButton: page.kind.isDetail });
    this.page = page;
    this.refreshButton = createButton("Refresh", "R", () => page.openView(), "accent");
    this.refreshButton.title = "The sorting has changed since this view was opened";
    const options = Object.entries(ORDER_NAMES).map(([value, name]) => new Option(name, value));
    const orderMenu = createElement("select", { ariaLabel: "Order", hidden: !page.kind.order }, ...options);
    orderMenu.value = page.order;
    orderMenu.onchange = () => page.setOrder(orderMenu.value);
    const sizeSlider = createElement("input.tile-size", { type: "range", min: 90, max: 420, ariaLabel: "Tile size" });
    Object.assign(sizeSlider, { title: "Tile size", value: page.grid.tileSize });
    sizeSlider.oninput = () => page.setTileSize(sizeSlider.valueAsNumber);
    this.controls.append(this.refreshButton, orderMenu, sizeSlider);
    this.renderView(null);
  }

  renderView(view) {
    const { route, kind } = this.page;
    const valueTitles = { text: `“${route.value}”`, directory: view?.name ?? "" };
    const title = kind.title ?? valueTitles[route.kind] ?? route.value;
    this.setHeading(title, [view && formatViewSize(route, view), kind.hint].filter(Boolean).join(" · "));
    this.refreshButton.hidden = true;
    const links = (view?.directories ?? []).map(({ id, name, count }) => {
      const size = createElement("small", {}, formatNumber(count));
      return createElement("a", { href: formatRoute("directory", id) }, createIcon("directory"), name, size);
    });
    this.directories.replaceChildren(...links);
  }
}
