// Dispatches key presses to the viewer, the page and the global actions, in that order.

import { app } from "./app.js";
import { createElement, showDialog } from "./dom.js";
import { showAdjacentPage } from "./sidebar.js";
import { VIEWER_KEYS, isViewerOpen } from "./viewer.js";

const NAVIGATION_HELP = [
  [["[", "]"], "The page before, or after"],
  [["←", "→", "↑", "↓"], "Move between images"],
  [["Enter"], "Enlarge an image, or open a burst or a group"],
  [["Esc"], "Close, deselect, or go back"],
];

function showKeyHelp(rows) {
  const entries = rows.flatMap(([keys, description]) => [
    createElement("dt", {}, ...keys.map((key) => createElement("kbd", {}, key))),
    createElement("dd", {}, description),
  ]);
  showDialog("help", "Keys", createElement("dl", {}, ...entries));
}

/** Return whether the focused control has its own use for the key. */
function isForControl({ target, key }) {
  if (target.matches("select, input:not([type=range])")) return true;
  if (target.matches("input")) return /^(Arrow|Page|Home|End)/.test(key);
  return target.matches("a, button") && [" ", "Enter"].includes(key);
}

/** `getGlobalKeys()` maps lowercase key names to actions, and `helpRows` describes them. */
export function setUpKeyboard(getGlobalKeys = () => ({}), helpRows = []) {
  const showHelp = () => showKeyHelp([...NAVIGATION_HELP, ...helpRows]);
  const navigationKeys = { "[": () => showAdjacentPage(-1), "]": () => showAdjacentPage(1), "?": showHelp };
  addEventListener("keydown", (event) => {
    if (event.defaultPrevented || document.querySelector("dialog[open]") || isForControl(event)) return;
    const key = event.key.toLowerCase();
    // Some keyboard layouts need AltGr or Option for a bracket.
    const isBracket = "[]".includes(key) && event.altKey;
    const isStandardShortcut = ["a", "z"].includes(key) && !event.altKey && !event.shiftKey;
    if ((event.ctrlKey || event.metaKey || event.altKey) && !isBracket && !isStandardShortcut) return;
    const keymaps = [isViewerOpen() ? VIEWER_KEYS : (app.page.getKeys?.() ?? {}), getGlobalKeys(), navigationKeys];
    const action = keymaps.find((keymap) => Object.hasOwn(keymap, key))?.[key];
    if (!action) return;
    event.preventDefault();
    // Auto-repeat would label images faster than the user can see them.
    if (!event.repeat || /^(arrow|page)/.test(key)) action(event);
  });
  // After a mouse click, Space and Enter belong to the images again.
  addEventListener("click", (event) => event.detail && event.target.closest?.("a, button, [type=range]")?.blur());
  return showHelp;
}
