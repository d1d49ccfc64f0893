// The spot check shows random sorted images, and reports how many of them the user calls right.

import { app, renderApp } from "./app.js";
import { showError } from "./banner.js";
import { createButton, createElement, formatPercent } from "./dom.js";
import { submitEdit } from "./edits.js";
import { callApi } from "./live_source.js";
import { PageHeader } from "./page_header.js";
import { createFullImage } from "./viewer.js";

function createResult({ judged_count: judgedCount, right_count: rightCount, low, high }) {
  if (!judgedCount) return [createElement("p", {}, "About 30 answers give a first idea, and 100 a good one.")];
  // Rounding outward never narrows the interval.
  const range = `${Math.floor(100 * low)}% to ${Math.ceil(100 * high)}%`;
  const interval = createElement("span");
  Object.assign(interval.style, { left: `${100 * low}%`, right: `${100 * (1 - high)}%` });
  return [
    createElement("strong", {}, `${formatPercent(rightCount / judgedCount)} right`),
    createElement("div.interval", {}, interval),
    createElement("p", {}, `${rightCount} of the ${judgedCount} that you checked.`),
    createElement("p", {}, `Of all images in your classes, very likely ${range} are right.`),
  ];
}

export class SpotCheckPage {
  #header = new PageHeader();
  #image = createElement("div.spot-image");
  #result = createElement("div.spot-result", { role: "status" });
  #rightButton = createButton("Right", "Y", () => this.#tile && this.#judgeTile(this.#tile.label), "primary");
  #wrongButton = createButton("Wrong", "N", () => this.#judgeTile(null));
  #tile = null;
  #isEmpty = false;
  #requestCount = 0;

  constructor(route) {
    this.route = route;
    const reload = () => this.#loadTile();
    const resetCount = () => submitEdit("reset_spot_check", {}, () => "The count starts again", reload).then(reload);
    this.#header.controls.append(createButton("Start over", "", resetCount));
    const buttons = createElement("div.spot-buttons", {}, this.#rightButton, this.#wrongButton);
    const note = "A wrong image leaves its class until you name it. To do both at once, press its true class.";
    const panel = createElement("aside", {}, buttons, this.#result, createElement("p.muted", {}, note));
    const body = createElement("div.spot-check", {}, this.#image, panel);
    this.element = createElement("section.page", {}, this.#header.element, body);
    this.#loadTile();
  }

  #setTile(tile) {
    this.#tile = tile;
    this.element.ariaBusy = !tile && !this.#isEmpty;
    this.#rightButton.disabled = this.#wrongButton.disabled = !tile;
  }

  async #loadTile() {
    const requestNumber = ++this.#requestCount;
    this.#setTile(null);
    try {
      const { tile, ...result } = await callApi("get_spot_check");
      if (requestNumber !== this.#requestCount) return;
      this.#isEmpty = !tile;
      this.#setTile(tile);
      if (tile) this.#header.setHeading(`Is this “${tile.label}”?`, `Spot check of a random image · ${tile.name}`);
      else this.#header.setHeading("Spot check", "No unlabeled image is in a class yet");
      this.#image.replaceChildren(...(tile ? [createFullImage(tile)] : []));
      this.#result.replaceChildren(...createResult(result));
    } catch (error) {
      showError(error.message);
    }
    if (app.page === this) renderApp();
  }

  refreshTiles() {
    if (this.#isEmpty) this.#loadTile();
  }

  async #judgeTile(label) {
    if (!this.#tile) return;
    const { image, label: predictedClass } = this.#tile;
    const formatStatus = () => `Saved as ${label === predictedClass ? "right" : "wrong"}`;
    this.#setTile(null);
    const parameters = { image, predicted_class: predictedClass, label };
    await submitEdit("judge_prediction", parameters, formatStatus, () => this.#loadTile());
    this.#loadTile();
  }

  getKeys() {
    return { n: () => this.#judgeTile(null) };
  }

  getTargets() {
    return this.#tile ? [this.#tile] : [];
  }

  submitLabels([[, label]]) {
    this.#judgeTile(label);
  }
}
