// Shows what the server is computing.

import { addRenderListener, app } from "./app.js";
import { createElement, formatCount, formatNumber, setText } from "./dom.js";

function formatActivity({ progress, answerCount }) {
  const { error, isComplete, isFitting, processedCount, totalCount } = progress;
  if (error) return `Stopped: ${error}`;
  if (!isComplete && !processedCount) return "Loading the model…";
  if (!isComplete) return `Analyzing ${formatNumber(processedCount)} of ${formatNumber(totalCount)}`;
  if (isFitting) return "Sorting with your answers…";
  return answerCount ? `${formatCount(answerCount, "answer")} saved` : "Ready";
}

export function createActivityIndicator() {
  const text = createElement("p");
  const bar = createElement("progress", { ariaLabel: "Images analyzed" });
  const indicator = createElement("section.activity", {}, text, bar);
  addRenderListener(() => {
    const { error, isComplete, isFitting, processedCount, totalCount } = app.state.progress;
    setText(text, formatActivity(app.state));
    Object.assign(bar, { max: totalCount, value: processedCount });
    indicator.title = `Labels are saved in ${app.state.labelsPath}`;
    indicator.dataset.phase = error ? "error" : !isComplete ? "loading" : isFitting ? "fitting" : "idle";
  });
  return indicator;
}
