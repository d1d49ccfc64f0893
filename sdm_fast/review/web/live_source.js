// The client of the server's API, and the data source of the live page.

import { setState } from "./app.js";
import { setConnected } from "./banner.js";

const POLL_INTERVAL_MS = 700;

let requestedStateCount = 0;
let appliedStateNumber = 0;

/** Call a method of the server's `Api`. A failure throws an error with the server's message and HTTP `status`. */
export async function callApi(method, parameters = {}) {
  let response;
  try {
    response = await fetch(`api/${method}`, { method: "POST", body: JSON.stringify(parameters) });
  } catch {
    throw new Error("The server does not answer.");
  }
  const content = await response.json().catch(() => ({ error: `the server answered with status ${response.status}` }));
  if (response.ok) return content;
  throw Object.assign(new Error(content.error), { status: response.status });
}

export async function refreshState() {
  const stateNumber = ++requestedStateCount;
  let state;
  try {
    state = await callApi("get_state");
  } catch (error) {
    return setConnected(false, [400, 507].includes(error.status) ? error.message : undefined);
  }
  setConnected(true);
  if (stateNumber < appliedStateNumber) return; // A later request has overtaken this one.
  appliedStateNumber = stateNumber;
  setState(state);
}

export function startPolling() {
  setTimeout(async () => {
    try {
      if (!document.hidden) await refreshState();
    } finally {
      startPolling();
    }
  }, POLL_INTERVAL_MS);
}

export const liveSource = {
  openView: (query) => callApi("open_view", query),
  getTiles: (view, start, count) => callApi("get_tiles", { view: view.id, start, count }),
  getThumbnailUrl: (image) => `thumbnails/${image}`,
  getOriginalUrl: (image) => `originals/${image}`,
};
