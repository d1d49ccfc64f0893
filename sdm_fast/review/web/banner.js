// The messages that float over the page: a failed edit, and a lost connection.

import { createElement, createIcon, createIconButton, setText } from "./dom.js";

const DISCONNECTED_TEXT = "The server has stopped. Your answers are saved; run the command again to continue.";

function createBanner(isDismissible) {
  const closeButton = isDismissible && createIconButton("close", "Dismiss", () => (banner.hidden = true));
  const text = createElement("p");
  const banner = createElement("div.banner", { role: "alert", hidden: true }, createIcon("warning"), text, closeButton);
  return banner;
}

const errorBanner = createBanner(true);
const connectionBanner = createBanner(false);
document.body.append(createElement("div.banners", {}, connectionBanner, errorBanner));

export function showError(message) {
  setText(errorBanner.querySelector("p"), message);
  errorBanner.hidden = false;
}

export function setConnected(isConnected, message = DISCONNECTED_TEXT) {
  setText(connectionBanner.querySelector("p"), isConnected ? "" : message);
  connectionBanner.hidden = isConnected;
}
