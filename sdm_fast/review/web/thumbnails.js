// Loads thumbnails a few at a time. A browser opens six connections, and an answer must not queue behind images.

import { app } from "./app.js";
import { createElement } from "./dom.js";

const MAX_CONCURRENT_LOADS = 4;

const loadedUrls = new Set(); // These are in the browser's cache.
let pendingLoads = [];
let activeLoadCount = 0;

function startLoads() {
  pendingLoads = pendingLoads.filter(({ image }) => image.isConnected); // The others have been scrolled away.
  while (activeLoadCount < MAX_CONCURRENT_LOADS && pendingLoads.length) {
    const { image, url } = pendingLoads.shift();
    activeLoadCount++;
    const finishLoad = (event) => {
      if (event.type === "load") loadedUrls.add(url);
      activeLoadCount--;
      startLoads();
    };
    image.addEventListener("load", finishLoad, { once: true });
    image.addEventListener("error", finishLoad, { once: true });
    image.src = url;
  }
}

/** Return the thumbnail of `tile`, which the caller must attach in the same task. Without one, return its name. */
export function createThumbnail(tile) {
  const url = app.source.getThumbnailUrl(tile.image);
  if (!url) return createElement("span.placeholder", {}, tile.name);
  const image = createElement("img", { alt: tile.name, draggable: false, decoding: "async" });
  image.onload = () => image.classList.add("is-loaded");
  image.onerror = () => image.replaceWith(createElement("span.placeholder", {}, `${tile.name} cannot be read`));
  if (url.startsWith("data:") || loadedUrls.has(url)) {
    image.classList.add("is-loaded");
    image.src = url;
  } else {
    pendingLoads.push({ image, url });
    queueMicrotask(startLoads);
  }
  return image;
}
