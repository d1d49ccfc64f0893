// The dialog that sorts the files and writes the other results, on the machine that runs the server.

import { app } from "./app.js";
import { createButton, createElement, showDialog } from "./dom.js";
import { callApi } from "./live_source.js";

const EXPORTS = [
  ["sort", "Sort into directories", "One directory for each class. Your originals are not changed.", "Sort"],
  ["model", "Model", "For sdm-fast predict, or to start the review of another pool with --model.", "Save model"],
  ["table", "Table", "The class of every image, as .csv or .parquet.", "Write table"],
  ["report", "Report", "One read-only HTML file to share.", "Write report"],
];
const FILE_MODES = { copy: "Copies", hardlinks: "Hard links", symlinks: "Symbolic links" };

const editedPaths = new Map();

function getObstacle() {
  if (!app.state.progress.isComplete) return "You can export when all images have been analyzed.";
  return app.state.classes.length ? "" : "Name at least one class first.";
}

function createExportRow([kind, title, description, action]) {
  const input = createElement("input", { ariaLabel: `${title}: path`, required: true, spellcheck: false });
  input.value = editedPaths.get(kind) ?? app.state.outputs[kind];
  input.oninput = () => editedPaths.set(kind, input.value);
  const modeOptions = Object.entries(FILE_MODES).map(([value, name]) => new Option(name, value));
  const modeMenu = createElement("select", { ariaLabel: "Type of files" }, ...modeOptions);
  const button = Object.assign(createButton(action, "", null, kind === "sort" ? "primary" : ""), { type: "submit" });
  const result = createElement("div.result", { role: "status" });
  const showResult = (className, text, warnings = []) => {
    const warningElements = warnings.map((warning) => createElement("p.warning", {}, warning));
    result.replaceChildren(createElement(`p.${className}`, {}, text), ...warningElements);
  };

  async function runExport(event) {
    event.preventDefault();
    if (getObstacle()) return showResult("error", getObstacle());
    button.disabled = true;
    showResult("muted", "Working…");
    try {
      const { path, warnings } = await callApi("export_result", { kind, path: input.value, mode: modeMenu.value });
      showResult("success", `Done: ${path}`, warnings);
    } catch (error) {
      showResult("error", error.message);
    }
    button.disabled = false;
  }

  const fields = createElement("div.fields", {}, input, kind === "sort" && modeMenu, button);
  const texts = [createElement("h3", {}, title), createElement("p.muted", {}, description)];
  return createElement("form", { onsubmit: runExport }, ...texts, fields, result);
}

export function openExportDialog() {
  const lacksThreshold = app.state.model && !app.state.model.hasThreshold;
  const note = getObstacle() || (lacksThreshold && "Label two images of a class first, or all images go to _unsure.");
  showDialog("export", "Export", note && createElement("p.note", {}, note), ...EXPORTS.map(createExportRow));
}
