// The bar at the bottom, with one button for each class that has a key.

import { addRenderListener, app, getClassColor, getSortedClasses } from "./app.js";
import { createButton, createElement, setText, updateChildren } from "./dom.js";
import { edits, undoEdit } from "./edits.js";
import {
  assignLabel,
  assignOutlier,
  clearLabels,
  confirmLabels,
  getClearableTiles,
  getConfirmableTiles,
  getTargetTiles,
  pickClass,
} from "./labeling.js";

function createClassButton({ name }) {
  const marker = createElement("span.class-marker");
  const text = createElement("span", {}, name);
  return createElement("button", { title: name, onclick: () => assignLabel(name) }, marker, text);
}

function formatStatus(hasTargets) {
  if (edits.pendingCount) return "Saving…";
  const fallback = hasTargets || !app.page.selection ? "" : "Select images, then give them a class";
  return app.page.getHint?.() || edits.status || fallback;
}

export function setUpToolbar(showHelp) {
  const classButtons = createElement("div.class-buttons");
  const confirmButton = createButton("Yes", "Y", confirmLabels);
  const pickButton = createButton("Name…", "C", pickClass);
  const outlierButton = createButton("Outlier", "O", assignOutlier);
  const clearButton = createButton("Clear", "Del", clearLabels, "optional");
  const undoButton = createButton("Undo", "Z", undoEdit);
  const status = createElement("p.status", { role: "status" });
  outlierButton.title = "None of my classes";
  confirmButton.title = "The suggested class is right";
  const actions = createElement("div.actions", {}, confirmButton, pickButton, outlierButton, clearButton, status);
  actions.append(undoButton, createButton("Keys", "?", showHelp, "optional"));
  const toolbar = createElement("footer.toolbar", {}, classButtons, actions);
  document.querySelector("main").append(toolbar);

  addRenderListener(() => {
    if (!app.page) return;
    const hasTargets = getTargetTiles().length > 0;
    const canConfirm = getConfirmableTiles().length > 0;
    const classes = getSortedClasses().filter(({ name }) => app.keysByClass.has(name));
    const items = classes.map(({ name }) => ({ key: name, name }));
    updateChildren(classButtons, items, createClassButton, (button, { name }) => {
      button.style.setProperty("--class-color", getClassColor(name));
      setText(button.firstChild, app.keysByClass.get(name));
      button.disabled = !hasTargets;
    });
    toolbar.hidden = !app.page.getTargets;
    pickButton.disabled = outlierButton.disabled = !hasTargets;
    pickButton.classList.toggle("primary", hasTargets && !canConfirm);
    confirmButton.classList.toggle("primary", canConfirm);
    confirmButton.disabled = !canConfirm;
    clearButton.disabled = !getClearableTiles().length;
    undoButton.disabled = !edits.undoStack.length;
    setText(status, formatStatus(hasTargets));
    // Some browsers dispatch no key events while a disabled button has the focus.
    if (document.activeElement?.disabled) document.activeElement.blur();
  });
}
