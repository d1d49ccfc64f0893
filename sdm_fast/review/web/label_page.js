// The labeling page asks one question at a time. After each answer it fetches suggestions that reflect that answer.

import { app, renderApp } from "./app.js";
import { showError } from "./banner.js";
import { OUTLIER_LABEL, createButton, createElement, formatCount } from "./dom.js";
import { saveLabels } from "./labeling.js";
import { callApi } from "./live_source.js";
import { PageHeader } from "./page_header.js";
import { QueryStage } from "./query_stage.js";
import { createThumbnail } from "./thumbnails.js";
import { closeViewer, getViewerTile, isViewerOpen } from "./viewer.js";

const SUGGESTION_COUNT = 13;
const MOSAIC_SIZE = 4;
const IDLE_MS = 1500; // without input, before the first real suggestions replace the random ones
const PLATEAU_TEXT = "More labels have stopped changing the result. Do a spot check, then export.";

const skippedImages = new Set();
let lastInputTime = -Infinity;
for (const type of ["pointermove", "keydown"]) addEventListener(type, () => (lastInputTime = performance.now()), true);

function formatQuestion({ tiles, label }) {
  const isSingle = tiles.length === 1;
  if (label === null || label === OUTLIER_LABEL) return isSingle ? "What is this?" : "What are these?";
  return isSingle ? `Is this “${label}”?` : `Are these “${label}”?`;
}

function formatInstruction({ tiles, label }) {
  if (tiles[0].rejectedClass) return `You said that it is not “${tiles[0].rejectedClass}”`;
  const subject = tiles.length > 1 ? `${tiles.length} similar images · Click any that do not belong` : tiles[0].name;
  return label === OUTLIER_LABEL ? `${subject} · Perhaps a new class, or none of yours` : subject;
}

export class LabelPage {
  #header = new PageHeader();
  #stage = new QueryStage();
  #cards = createElement("div.query-cards");
  #plateauNote = createElement("a.plateau", { href: "#progress" }, PLATEAU_TEXT);
  #refreshButton = createButton("Better suggestions are ready", "R", () => this.#loadQueries(), "accent");
  #queries = [];
  #isProvisional = false;
  #requestCount = 0;

  constructor(route) {
    this.route = route;
    this.#header.controls.append(this.#refreshButton, createButton("Skip", "S", () => this.#skipQuery()));
    const queueHeader = createElement("header", {}, createElement("h3", {}, "Up next"), this.#plateauNote);
    const queue = createElement("section.queue", {}, queueHeader, this.#cards);
    const stageArea = createElement("div.stage-area", {}, this.#stage.element);
    this.element = createElement("section.page.label-page", {}, this.#header.element, stageArea, queue);
    this.renderState();
    this.#loadQueries();
  }

  destroy() {
    this.#stage.destroy();
  }

  get #isBusy() {
    return this.element.ariaBusy === "true";
  }

  renderState() {
    const { progress, model, classes } = app.state;
    const hasBetterQueries = this.#isProvisional && progress.hasEnoughFeatures && !this.#isBusy;
    this.#refreshButton.hidden = !hasBetterQueries;
    this.#plateauNote.hidden = !model?.hasPlateaued;
    const isIdle = performance.now() - lastInputTime > IDLE_MS && !isViewerOpen() && !document.querySelector("dialog");
    // With a class, one key press is an answer, and it could land on an image that the user has not seen.
    if (hasBetterQueries && isIdle && (!classes.length || lastInputTime < 0)) this.#loadQueries();
  }

  #startRequest() {
    this.element.ariaBusy = true;
    return ++this.#requestCount;
  }

  async #loadQueries() {
    const requestNumber = this.#startRequest();
    try {
      const result = await callApi("get_suggestions", { count: SUGGESTION_COUNT, skipped: [...skippedImages] });
      if (requestNumber !== this.#requestCount) return;
      this.#isProvisional = result.isProvisional;
      this.#showQueries(result.queries);
    } catch (error) {
      this.#isProvisional = false;
      this.#showQueries(this.#queries.slice(1));
      showError(`No suggestions: ${error.message}`);
    }
  }

  #showQueries(queries, excludedPositions) {
    const [query, ...others] = (this.#queries = queries);
    this.#requestCount++;
    this.element.ariaBusy = false;
    if (app.page === this) closeViewer();
    if (query) this.#header.setHeading(formatQuestion(query), formatInstruction(query));
    else this.#header.setHeading("Nothing is left to label", skippedImages.size ? "Reload to see skipped images" : "");
    this.#stage.showTiles(query?.tiles ?? [], excludedPositions);
    this.#cards.replaceChildren(...others.map((other) => this.#createCard(other)));
  }

  #createCard(query) {
    const { tiles } = query;
    const shownTiles = tiles.slice(0, tiles.length >= MOSAIC_SIZE ? MOSAIC_SIZE : 1);
    const onclick = () => {
      if (!this.#isBusy) this.#showQueries([query, ...this.#queries.filter((other) => other !== query)]);
    };
    const card = createElement("button.query-card", { onclick, title: formatCount(tiles.length, "image") });
    card.classList.toggle("is-mosaic", shownTiles.length > 1);
    card.append(...shownTiles.map(createThumbnail));
    if (tiles.length > 1) card.append(createElement("small", {}, String(tiles.length)));
    return card;
  }

  #skipQuery() {
    if (this.#isBusy) return;
    for (const tile of this.#stage.tiles) skippedImages.add(tile.image);
    this.#loadQueries();
  }

  getKeys() {
    return { ...this.#stage.getKeys(), s: () => this.#skipQuery(), r: () => this.#isBusy || this.#loadQueries() };
  }

  /** The tiles carry the label in the question, which is what "Yes" confirms. */
  getTargets() {
    if (this.#isBusy) return [];
    const tiles = isViewerOpen() ? [getViewerTile()] : this.#stage.getIncludedTiles();
    const label = this.#queries[0]?.label === OUTLIER_LABEL ? null : this.#queries[0]?.label;
    return tiles.map((tile) => ({ ...tile, label, isLabeled: false, rejectedClass: null }));
  }

  getHint() {
    const { tiles, excludedPositions } = this.#stage;
    return excludedPositions.size ? `${tiles.length - excludedPositions.size} of ${tiles.length} selected` : "";
  }

  async submitLabels(labels) {
    const [queries, { tiles, excludedPositions }] = [this.#queries, this.#stage];
    const restoreQuery = () => this.#showQueries(queries, excludedPositions);
    const remaining = isViewerOpen() ? tiles.filter((tile) => tile.image !== labels[0][0]) : [];
    const requestNumber = this.#startRequest();
    renderApp();
    const isSaved = await saveLabels(labels, { is_group: true }, restoreQuery);
    if (requestNumber !== this.#requestCount) return;
    if (!isSaved) restoreQuery();
    else if (remaining.length) this.#showQueries([{ ...queries[0], tiles: remaining }, ...queries.slice(1)]);
    else this.#loadQueries();
  }
}
