// The chart of the estimate against the number of answers.

import { app } from "./app.js";
import { createElement, createSvgElement, formatCount, formatPercent } from "./dom.js";
import { createCard } from "./overview_page.js";

const [WIDTH, HEIGHT] = [560, 230];
const [LEFT, RIGHT, TOP, BOTTOM] = [40, 544, 12, 196];

function drawChart(points) {
  const maxCount = Math.max(10, points.at(-1).answer_count);
  const minValue = Math.min(0.8, Math.floor(5 * Math.min(...points.map(({ interval }) => interval[0]))) / 5);
  const toX = (count) => LEFT + ((RIGHT - LEFT) * count) / maxCount;
  const toY = (value) => BOTTOM - ((BOTTOM - TOP) * (value - minValue)) / (1 - minValue);
  const trace = (getValue) => points.map((point) => `${toX(point.answer_count)},${toY(getValue(point))}`);
  const drawText = (x, y, text, anchor) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);

  const chart = createSvgElement("svg", { class: "history", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
  for (let step = 0; step <= 4; step++) {
    const value = minValue + ((1 - minValue) * step) / 4;
    const count = Math.round((maxCount * step) / 4);
    chart.append(createSvgElement("path", { class: "rule", d: `M${LEFT} ${toY(value)}H${RIGHT}` }));
    chart.append(drawText(LEFT - 6, toY(value) + 4, formatPercent(value), "end"));
    chart.append(drawText(toX(count), BOTTOM + 16, String(count), "middle"));
  }
  const band = [...trace(({ interval }) => interval[1]), ...trace(({ interval }) => interval[0]).reverse()];
  const { answer_count: lastCount, accuracy: lastValue } = points.at(-1);
  chart.append(
    drawText((LEFT + RIGHT) / 2, HEIGHT - 2, "answers", "middle"),
    createSvgElement("polygon", { points: band.join(" ") }),
    createSvgElement("polyline", { points: trace(({ accuracy }) => accuracy).join(" ") }),
    createSvgElement("circle", { cx: toX(lastCount), cy: toY(lastValue), r: 4 }),
  );
  chart.ariaLabel = `${formatPercent(lastValue)} sorted right after ${lastCount} answers`;
  return chart;
}

function formatAdvice(history) {
  if (app.state.model?.hasPlateaued) return "More labels have stopped helping. Do a spot check, then export.";
  if (history.length < 2) return "The estimate appears here after your first answers.";
  const movedCount = Math.round(history.at(-1).changed_fraction * app.state.counts.all);
  if (!movedCount) return "Keep labeling.";
  return `Keep labeling: your latest answers moved ${formatCount(movedCount, "image")}.`;
}

export function createHistoryCard() {
  const { history } = app.state.overview;
  const points = history.filter(({ accuracy, interval }) => accuracy !== null && interval);
  const advice = createElement("p.advice", {}, formatAdvice(history));
  return createCard("Sorted right, as you label", advice, points.length > 0 && drawChart(points));
}
