// The overview: the metrics, the charts and the size of each class.

import { app, getClassColor, getSortedClasses } from "./app.js";
import { OUTLIER_LABEL, createElement, formatCount, formatNumber, formatPercent } from "./dom.js";
import { PageHeader } from "./page_header.js";
import { formatRoute } from "./router.js";

export function createCard(title, ...children) {
  return createElement("section.card", {}, createElement("h3", {}, title), ...children);
}

function createMetric({ caption, value, description, interval }) {
  const texts = [description, interval].filter(Boolean).map((text) => createElement("p", {}, text));
  return createCard(caption, createElement("strong", {}, value), ...texts);
}

function createClassBars() {
  const rows = getSortedClasses().map((row) => ({ ...row, label: row.name, href: formatRoute("class", row.name) }));
  const { outliers } = app.state.counts;
  rows.push({ name: "Outliers", label: OUTLIER_LABEL, count: outliers, href: formatRoute("outliers") });
  const maxCount = Math.max(1, ...rows.map(({ count }) => count));
  const bars = rows.map(({ name, label, count, labeledCount, href }) => {
    const bar = createElement("span.bar");
    Object.assign(bar.style, { width: `${(100 * count) / maxCount}%`, background: getClassColor(label) });
    const note = createElement("small", {}, labeledCount ? formatCount(labeledCount, "label") : "");
    const cells = [createElement("span.title", {}, name), createElement("span", {}, bar), formatNumber(count), note];
    return createElement("a", { href }, ...cells);
  });
  return createCard("Images in each class", createElement("div.class-bars", {}, ...bars));
}

function createTestTable(results) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  const rows = results.map(({ name, count, accuracy, recall }) =>
    createRow("td", [name, formatNumber(count), formatPercent(accuracy), recall === null ? "" : formatPercent(recall)]),
  );
  const header = createRow("th", ["Class", "Images", "Right class", "Not called outliers"]);
  return createCard("Test set", createElement("table", {}, header, ...rows));
}

function createSkippedList({ count, lines }) {
  const list = createElement("ul", {}, ...lines.map((line) => createElement("li", {}, line)));
  return createCard(`${formatCount(count, "file")} could not be read in full`, list);
}

export class OverviewPage {
  #body = createElement("div.overview");
  #signature = "";

  /** `createExtraCards()` returns the cards that precede the class sizes. */
  constructor(route, title, createExtraCards = () => []) {
    Object.assign(this, { route, createExtraCards });
    const header = new PageHeader();
    header.setHeading(title);
    this.element = createElement("section.page", {}, header.element, this.#body);
    this.renderState();
  }

  renderState() {
    const { overview, classes, counts, model } = app.state;
    const signature = JSON.stringify([overview, classes, counts, model]);
    if (signature === this.#signature) return;
    this.#signature = signature;
    const { metrics, notes, charts = [], testResults = [], skipped } = overview;
    const cards = [
      ...this.createExtraCards(),
      classes.length > 0 && createClassBars(),
      testResults.length > 0 && createTestTable(testResults),
      ...charts.map(({ title, url }) => createCard(title, createElement("img.chart", { src: url, alt: title }))),
      skipped.count > 0 && createSkippedList(skipped),
    ];
    this.#body.replaceChildren(
      ...notes.map((note) => createElement("p.note", {}, note)),
      createElement("div.metrics", {}, ...metrics.map(createMetric)),
      createElement("div.cards", {}, ...cards),
    );
  }
}
