// The slider of the outlier threshold. Its value is nonlinear, because most useful values of `keep` are near 1.

import { addRenderListener, app } from "./app.js";
import { createButton, createElement, formatCount, setText } from "./dom.js";
import { submitEdit } from "./edits.js";

const MIN_KEEP = 0.5;
const SLIDER_MAX = 100;

const toKeep = (value) => 1 - (1 - MIN_KEEP) * (value / SLIDER_MAX) ** 2;
const toSliderValue = (keep) => SLIDER_MAX * Math.sqrt((1 - keep) / (1 - MIN_KEEP));

export function createThresholdControl() {
  const slider = createElement("input", { type: "range", max: SLIDER_MAX, ariaLabel: "Outlier threshold" });
  const summary = createElement("span");
  const autoButton = createButton("Auto", "", () => submitEdit("set_keep", { keep: null }), "small");
  autoButton.title = "Use the threshold with the best estimate";
  const endLabels = ["I have all my classes", "Strict"].map((text) => createElement("span", {}, text));
  const header = createElement("header", {}, summary, autoButton);
  const control = createElement("section.threshold", {}, header, slider, createElement("footer", {}, ...endLabels));
  let isSending = false;
  let isDragging = false;

  // At most one request is in flight, and the last one carries the final value.
  slider.oninput = async () => {
    if (isSending) return;
    isSending = true;
    for (let sentValue; sentValue !== slider.value; ) {
      sentValue = slider.value;
      await submitEdit("set_keep", { keep: toKeep(slider.valueAsNumber) });
    }
    isSending = false;
  };
  slider.onpointerdown = () => (isDragging = true);
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isDragging = false));

  let displayedKeep = null;
  addRenderListener(() => {
    const { model, counts } = app.state;
    slider.disabled = !model;
    autoButton.disabled = !model || model.isKeepAutomatic;
    setText(summary, model ? formatCount(counts.outliers, "outlier") : "Outliers");
    if (isSending || isDragging || model?.keep === displayedKeep) return;
    displayedKeep = model?.keep;
    slider.value = toSliderValue(displayedKeep ?? 1);
  });
  return control;
}
