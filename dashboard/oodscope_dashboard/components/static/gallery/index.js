// One page of a thumbnail gallery, with pagination.

import { createElement } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";
import { createGallery, createTileLink } from "../shared/tiles.js";

function createPager({ data, setTriggerValue }) {
  const endIndex = data.startIndex + data.tiles.length;
  const isFirstPage = data.startIndex === 0;
  const previousButton = createElement("button", { ariaLabel: "Previous page", disabled: isFirstPage }, "‹");
  previousButton.onclick = () => setTriggerValue("page", { page: data.page - 1 });
  const nextButton = createElement("button", { ariaLabel: "Next page", disabled: endIndex >= data.totalCount }, "›");
  nextButton.onclick = () => setTriggerValue("page", { page: data.page + 1 });
  const rangeText = `${data.startIndex + 1}–${endIndex} of ${formatNumber(data.totalCount)}`;
  return createElement("div", { className: "pager" }, previousButton, nextButton, rangeText);
}

/** Render the tiles in `component.data`, replacing the previous page. */
export default function renderGallery(component) {
  const { parentElement, data } = component;
  const { tileWidth, totalCount } = data;
  const tileLinks = data.tiles.map((tile) => createTileLink(tile));
  const gallery = createGallery({ name: data.name, tileLinks, tileWidth, totalCount });
  if (tileLinks.length === 0) gallery.append(createElement("div", { className: "pager" }, "No images."));
  if (tileLinks.length < totalCount) gallery.append(createPager(component));
  parentElement.querySelector(".gallery")?.remove();
  parentElement.append(gallery);
}
