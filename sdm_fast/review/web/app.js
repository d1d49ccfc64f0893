// The state that all components share.

import { OUTLIER_LABEL } from "./dom.js";

const GOLDEN_ANGLE = 137.5; // Consecutive multiples give well-separated hues.
const FIRST_HUE = 250;

export const app = {
  source: null, // supplies the views, tiles and image URLs: `liveSource` or `reportSource`
  state: null, // the latest summary of the session
  page: null, // the component that fills #content
  isLive: false,
  keysByClass: new Map(),
};

const listeners = [];
const classIndices = new Map();

/** Register `listener` to run after the state, the page or its selection has changed. */
export function addRenderListener(listener) {
  listeners.push(listener);
}

export function renderApp() {
  for (const listener of listeners) listener();
}

export function setState(state) {
  const hasNewRevision = state.revision !== app.state?.revision;
  app.state = state;
  app.keysByClass = new Map(state.keys);
  classIndices.clear();
  state.classes.forEach(({ name }, index) => classIndices.set(name, index));
  if (hasNewRevision) app.page?.refreshTiles?.();
  renderApp();
}

function getKeyRank(name) {
  return app.keysByClass.has(name) ? "1234567890".indexOf(app.keysByClass.get(name)) : 10 + classIndices.get(name);
}

/** Return the classes in the order of their keys. */
export function getSortedClasses() {
  return app.state.classes.toSorted((first, second) => getKeyRank(first.name) - getKeyRank(second.name));
}

export function getClassColor(name) {
  if (name === OUTLIER_LABEL) return "var(--outlier)";
  if (!classIndices.has(name)) return "var(--muted)";
  return `oklch(0.78 0.13 ${(FIRST_HUE + GOLDEN_ANGLE * getKeyRank(name)) % 360})`;
}
