// Captioned thumbnails that open their image in the Explorer.

import { createElement, updatePixelation } from "./dom.js";
import { buildImagePageUrl, openImagePage } from "./navigation.js";

/** Create the badge for a formatted verdict, such as "OOD" or "OOD: cat". */
export function createVerdictBadge(verdictText) {
  const badge = createElement("b", { className: "badge" }, verdictText);
  const [verdictName] = verdictText.split(":");
  badge.dataset.verdict = verdictName.toLowerCase();
  return badge;
}

/** Create the link for a `tile` that the server serialized. `loading` is the image's attribute: "lazy" or "eager". */
export function createTileLink(tile, loading = "lazy") {
  const thumbnail = createElement("img", { loading, src: tile.url, alt: tile.name });
  thumbnail.onload = () => updatePixelation(thumbnail);

  const subtitle = [tile.role, tile.caption].filter(Boolean).join(" · ");
  const tooltip = [tile.set, tile.name, tile.label, subtitle].filter(Boolean).join("\n");
  const link = createElement("a", { className: "tile", href: buildImagePageUrl(tile), title: tooltip });
  link.append(thumbnail, createElement("span", {}, tile.title), createElement("span", {}, subtitle));
  if (tile.verdict) link.append(createVerdictBadge(tile.verdict));
  link.style.setProperty("--role-color", tile.color);
  link.dataset.set = tile.set;
  link.dataset.index = tile.index;

  // The inherited query parameters may have changed since the link was created.
  link.onpointerdown = () => {
    link.href = buildImagePageUrl(tile);
  };
  link.onclick = (event) => {
    const opensNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
    if (opensNewTab) return;
    event.preventDefault();
    const isRepeatedClick = event.detail > 1;
    if (!isRepeatedClick) openImagePage(tile);
  };
  return link;
}

/** Create a gallery of `tileLinks`. Without `tileWidth` (pixels), each tile fills the gallery's width. */
export function createGallery({ name, tileLinks, tileWidth, totalCount = tileLinks.length }) {
  const tileList = createElement("div", { className: "tiles" }, ...tileLinks);
  const gallery = createElement("div", { className: "gallery" }, tileList);
  gallery.style.setProperty("--tile-width", tileWidth ? `${tileWidth}px` : "min(100%, 70vh)");
  gallery.dataset.name = name;
  gallery.dataset.total = totalCount;
  return gallery;
}
