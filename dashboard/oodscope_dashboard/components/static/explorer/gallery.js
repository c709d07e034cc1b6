// One page of the selected images.

import { createElement } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";
import { createGallery } from "../shared/tiles.js";
import { OUTCOME_COLUMN } from "./columns.js";
import { createButton, createSelect, createTile, setOptions } from "./elements.js";
import { getLabels } from "./selection.js";

const ORDER_OPTIONS = [
  ["highest", "Most OOD first"],
  ["lowest", "Least OOD first"],
  ["disagreement", "Largest disagreement first"],
];
const TILE_GAP_PIXELS = 6; // as in tiles.css
const MAX_TILE_COUNT = 120;

export class GalleryView {
  /** The position in the selection of the first tile. */
  startIndex = 0;
  #explorer;
  #requestedTileCount = 0;
  #orderSelect;
  #rangeText = createElement("span");
  #previousButton = createButton("‹", () => this.#turnPage(-1), { ariaLabel: "Previous page" });
  #nextButton = createButton("›", () => this.#turnPage(1), { ariaLabel: "Next page" });
  #tiles = createElement("div", { className: "tile-area" });

  constructor(explorer) {
    this.#explorer = explorer;
    this.#orderSelect = createSelect("Order", (order) => explorer.setState({ order }));
    const note = createElement("small", {}, "Each caption is the percentage of ID images that score lower.");
    const controls = [this.#orderSelect, this.#previousButton, this.#nextButton, this.#rangeText, note];
    const header = createElement("header", {}, ...controls);
    this.element = createElement("section", { className: "selected-images" }, header, this.#tiles);
    new ResizeObserver(() => {
      const hasNewLayout = this.#requestedTileCount > 0 && this.#requestedTileCount !== this.#computeTileCount();
      if (hasNewLayout && this.element.isConnected) explorer.refresh();
    }).observe(this.#tiles);
  }

  /** Return the fields of the summary request that select the current page. */
  buildRequest() {
    this.#requestedTileCount = this.#computeTileCount();
    return { order: this.#order, start_index: this.startIndex, tile_count: this.#requestedTileCount };
  }

  render({ tiles, startIndex, count }) {
    this.startIndex = startIndex;
    const endIndex = startIndex + tiles.length;
    setOptions(this.#orderSelect, ORDER_OPTIONS, this.#order);
    this.#previousButton.disabled = startIndex === 0;
    this.#nextButton.disabled = endIndex >= count;
    const rangeText = `${formatNumber(startIndex + 1)}–${formatNumber(endIndex)} of ${formatNumber(count)}`;
    this.#rangeText.textContent = count > 0 ? rangeText : "No image is selected.";
    const tileLinks = tiles.map((tile) => createTile(tile, () => this.#explorer.openImage(tile)));
    const tileWidth = this.#readLayoutNumber("--gallery-tile-width");
    this.#tiles.replaceChildren(createGallery({ name: "selection", tileLinks, tileWidth, totalCount: count }));
  }

  /** The user's order or else the one with the worst errors first, which for false negatives is the lowest score. */
  get #order() {
    const { order, select } = this.#explorer.state;
    const isFalseNegatives = getLabels(select, OUTCOME_COLUMN).join() === "false negative";
    return order || (isFalseNegatives ? "lowest" : "highest");
  }

  #readLayoutNumber(property) {
    return parseFloat(getComputedStyle(this.element).getPropertyValue(property)) || 1;
  }

  #computeTileCount() {
    const tilePitch = this.#readLayoutNumber("--gallery-tile-width") + TILE_GAP_PIXELS;
    const columnCount = Math.max(1, Math.floor((this.#tiles.clientWidth + TILE_GAP_PIXELS) / tilePitch));
    return Math.min(columnCount * this.#readLayoutNumber("--gallery-row-count"), MAX_TILE_COUNT);
  }

  #turnPage(direction) {
    this.startIndex = Math.max(0, this.startIndex + direction * this.#requestedTileCount);
    this.#explorer.refresh();
  }
}
