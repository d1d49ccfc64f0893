// Sends the edits to the server one at a time, and undoes them. Only a confirmed edit is shown as saved.

import { app, renderApp } from "./app.js";
import { showError } from "./banner.js";
import { callApi, refreshState } from "./live_source.js";

export const edits = { pendingCount: 0, status: "", undoStack: [] };

let queueTail = Promise.resolve();

/** Run `task` after all earlier edits. It resolves to the task's result, or to undefined after showing its error. */
function enqueueEdit(task) {
  edits.pendingCount++;
  renderApp();
  queueTail = queueTail
    .then(task)
    .catch((error) => {
      edits.status = "";
      showError(`Not saved: ${error.message}`);
    })
    .finally(() => {
      edits.pendingCount--;
      renderApp();
      refreshState();
    });
  return queueTail;
}

/**
 * Call the API `method`, and resolve to whether it succeeded.
 *
 * `formatStatus(count)` describes the result for `count` images, and `onUndo` runs if it is undone on the same page.
 */
export async function submitEdit(method, parameters, formatStatus, onUndo) {
  const { page } = app;
  const isSaved = await enqueueEdit(async () => {
    const { change, count } = await callApi(method, parameters);
    if (change !== undefined) edits.undoStack.push({ change, page, onUndo });
    if (formatStatus) edits.status = formatStatus(count);
    return true;
  });
  return isSaved === true;
}

export function undoEdit() {
  enqueueEdit(async () => {
    const entry = edits.undoStack.at(-1);
    if (!entry) return;
    await callApi("undo_change", { change: entry.change });
    edits.undoStack.pop();
    edits.status = "Undone";
    if (entry.page === app.page) entry.onUndo?.();
  });
}

addEventListener("beforeunload", (event) => edits.pendingCount && event.preventDefault());
