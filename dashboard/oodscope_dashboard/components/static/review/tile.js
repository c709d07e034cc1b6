// One image in the review grid.

import { createElement, updatePixelation } from "../shared/dom.js";
import { createVerdictBadge } from "../shared/tiles.js";
import { formatVerdict } from "../shared/verdicts/format.js";
import { verdictStore } from "../shared/verdicts/store.js";

/** An image's thumbnail button, together with the server's data for the image. */
export class Tile {
  /** The `{tiles, element}` group that contains this tile. */
  group = null;
  /** The server's data for the confirmed outlier that brought this unflagged image into the queue, or null. */
  similarOutlier = null;
  /** Whether this tile's latest decision replaced an existing verdict. */
  wasRevised = false;

  #badgeText = "";

  constructor({ imageId, rank, name, url, set, row, pool, flagged, prediction }) {
    Object.assign(this, { imageId, rank, name, url, set, row, pool, flagged, prediction });
    this.thumbnail = createElement("img", { src: `${url}?size=tile`, alt: name, draggable: false });
    this.thumbnail.onload = () => updatePixelation(this.thumbnail);
    this.element = createElement("button", { className: "grid-tile", title: name, tabIndex: -1 }, this.thumbnail);
    if (!flagged) this.element.append(createElement("small", {}, "not flagged"));
  }

  /** The image's verdict record, or null. */
  get record() {
    return verdictStore.getRecord(this.imageId);
  }

  renderBadge() {
    const badgeText = formatVerdict(this.record);
    if (badgeText === this.#badgeText) return;
    this.#badgeText = badgeText;
    this.element.querySelector(".badge")?.remove();
    if (badgeText) this.element.append(createVerdictBadge(badgeText));
  }
}

/** Return whether `tile` has no verdict. */
export function isUnreviewed(tile) {
  return tile.record === null;
}

/** Return the tiles that a verdict for `group` applies to: the unreviewed ones, or all if there are none. */
export function getGroupTargets(group) {
  const unreviewedTiles = group.tiles.filter(isUnreviewed);
  return unreviewedTiles.length > 0 ? unreviewedTiles : group.tiles;
}
