// The entry point of the read-only report.

import { app, setState } from "./app.js";
import { GridPage } from "./grid_page.js";
import { setUpKeyboard } from "./keyboard.js";
import { OverviewPage } from "./overview_page.js";
import { reportSource } from "./report_source.js";
import { startRouter } from "./router.js";
import { createLinkItem, listClassItems, setUpSidebar } from "./sidebar.js";
import { VIEW_KINDS } from "./view_titles.js";

function listReportSections() {
  const { counts, suggestionCount } = app.state;
  const items = [
    createLinkItem("all", "grid", counts.all),
    createLinkItem("overview", "chart", undefined, "Overview"),
    createLinkItem("uncertain", "question"),
    suggestionCount > 0 && createLinkItem("next", "tag", suggestionCount),
    counts.errors > 0 && createLinkItem("errors", "warning", counts.errors),
  ];
  return [{ title: "", items }, { title: "Classes", items: listClassItems() }];
}

function createReportPage(route) {
  if (route.kind === "overview") return new OverviewPage(route, "Overview");
  return VIEW_KINDS.has(route.kind) ? new GridPage(route) : undefined;
}

app.source = reportSource;
setState(reportSource.state);
setUpSidebar(listReportSections);
setUpKeyboard();
startRouter(reportSource.hasThumbnails ? "all" : "overview", createReportPage);
