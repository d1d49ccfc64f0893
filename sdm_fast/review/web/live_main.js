// The entry point of the live page.

import { createActivityIndicator } from "./activity.js";
import { addRenderListener, app, renderApp, setState } from "./app.js";
import { createButton, createElement, createIcon, formatPercent } from "./dom.js";
import { EditableGridPage } from "./editable_grid_page.js";
import { undoEdit } from "./edits.js";
import { openExportDialog } from "./export_dialog.js";
import { createHistoryCard } from "./history_card.js";
import { setUpKeyboard } from "./keyboard.js";
import { LabelPage } from "./label_page.js";
import { assignLabel, assignOutlier, clearLabels, confirmLabels, pickClass, showSimilarImages } from "./labeling.js";
import { callApi, liveSource, startPolling } from "./live_source.js";
import { OverviewPage } from "./overview_page.js";
import { startRouter } from "./router.js";
import { createSearchBox, focusSearch } from "./search_box.js";
import { createLinkItem, listClassItems, setUpSidebar } from "./sidebar.js";
import { SpotCheckPage } from "./spot_check_page.js";
import { createThresholdControl } from "./threshold.js";
import { setUpToolbar } from "./toolbar.js";
import { VIEW_KINDS } from "./view_titles.js";

const LABELING_HELP = [
  [["1", "…", "0"], "Give the class that has this key"],
  [["C"], "Give any class, or a new one"],
  [["O"], "Outlier: none of my classes"],
  [["Y"], "Yes, the suggested class is right"],
  [["N"], "Wrong, in the spot check"],
  [["S"], "Skip this question"],
  [["Space"], "Select or deselect; Shift selects a range"],
  [["A"], "Select all images that you have seen"],
  [["Del"], "Clear the label"],
  [["Z"], "Undo"],
  [["M"], "More like this"],
  [["/"], "Search by text"],
  [["E"], "Rename or merge the class"],
  [["R"], "Refresh the order"],
];

let rootDirectories = [];

function getLabelingKeys() {
  const classKeys = [...app.keysByClass].map(([name, key]) => [key, () => assignLabel(name)]);
  return {
    ...Object.fromEntries(classKeys),
    c: pickClass,
    o: assignOutlier,
    y: confirmLabels,
    delete: clearLabels,
    backspace: clearLabels,
    z: undoEdit,
    m: showSimilarImages,
    "/": focusSearch,
  };
}

function listSections() {
  const { counts, model } = app.state;
  const workflow = [
    createLinkItem("label", "tag", undefined, "Label"),
    createLinkItem("spot-check", "dice", undefined, "Spot check"),
    createLinkItem("progress", "chart", model?.estimate ? formatPercent(model.estimate) : undefined, "Progress"),
  ];
  const library = [
    createLinkItem("all", "grid", counts.all),
    createLinkItem("uncertain", "question"),
    createLinkItem("labeled", "check", counts.labeled),
    createLinkItem("errors", "warning", counts.errors),
    counts.rejected > 0 && createLinkItem("rejected", "close", counts.rejected),
  ];
  const directories = rootDirectories.map(({ id, name, count }) =>
    createLinkItem("directory", "directory", count, name, id),
  );
  return [
    { title: "", items: workflow },
    { title: "Library", items: library },
    { title: "Classes", items: listClassItems() },
    { title: "Directories", items: directories },
  ];
}

function createPage(route) {
  if (route.kind === "label") return new LabelPage(route);
  if (route.kind === "spot-check") return new SpotCheckPage(route);
  if (route.kind === "progress") return new OverviewPage(route, "Progress", () => [createHistoryCard()]);
  return VIEW_KINDS.has(route.kind) ? new EditableGridPage(route) : undefined;
}

Object.assign(app, { source: liveSource, isLive: true });
setState(await callApi("get_state"));
setUpSidebar(listSections);
const exportButton = createButton("Export", "", openExportDialog, "export-button");
exportButton.prepend(createIcon("export"));
const sidebar = document.getElementById("sidebar");
sidebar.firstChild.after(createSearchBox());
sidebar.append(createElement("footer", {}, createThresholdControl(), createActivityIndicator(), exportButton));
setUpToolbar(setUpKeyboard(getLabelingKeys, LABELING_HELP));
addRenderListener(() => app.page?.renderState?.());
startRouter("label", createPage);
startPolling();
rootDirectories = await callApi("get_directories");
renderApp();
