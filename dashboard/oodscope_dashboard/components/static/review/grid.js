// The scrolling grid of grouped tiles, with its current tile and its selection.
//
// The grid holds a prefix of the server's review queue, and fetches more as the user advances. Verdicts reorder the
// queue, but groups that the user has already seen keep their positions.

import { createElement } from "../shared/dom.js";
import { formatCount } from "../shared/format.js";
import { postJson } from "../shared/http.js";
import { openImagePage } from "../shared/navigation.js";
import { verdictStore } from "../shared/verdicts/store.js";
import { isMostlyVisible, scrollToElement } from "./grid_geometry.js";
import { getGroupTargets, isUnreviewed, Tile } from "./tile.js";

const MIN_PREFETCHED_TILES = 30; // counted from the current tile
const MIN_PREFETCHED_GROUPS = 2; // counted from the last group that the user has seen

function listRanks(groups) {
  return groups.flatMap((group) => group.tiles).map((tile) => tile.rank);
}

/** Displays the images that match `filters`. */
export class TileGrid {
  element = createElement("div", { className: "tile-grid" });
  groups = [];
  tiles = [];
  /** Null before the first response, and when no image is left to review. */
  currentTile = null;
  selectedTiles = new Set();
  /** The number of matching images that are not loaded yet. It is Infinity before the first response. */
  remainingCount = Infinity;

  #listeners = null;
  #tilesByRank = new Map(); // a reordered tile is reused, so that its thumbnail does not load again
  #seenGroupCount = 0;
  #selectionAnchor = null;
  #scrollOffset = 0;

  /** `queryTile` is the image that a similarity search started from. */
  constructor(filters, queryTile = null) {
    this.filters = filters;
    this.queryTile = queryTile;
    this.element.onscroll = () => {
      if (!this.element.isConnected) return;
      this.#scrollOffset = this.element.scrollTop;
      this.#updateSeenGroupCount();
      if (this.needsMoreTiles) this.#listeners.onNeedsMoreTiles();
    };
  }

  /** The tiles that a verdict applies to: the selection, or else the current tile. */
  get targetTiles() {
    if (this.selectedTiles.size > 0) return this.tiles.filter((tile) => this.selectedTiles.has(tile));
    return this.currentTile ? [this.currentTile] : [];
  }

  /** The loaded tiles after the current tile. */
  get followingTiles() {
    if (!this.currentTile) return [];
    return this.tiles.slice(this.tiles.indexOf(this.currentTile) + 1);
  }

  get needsMoreTiles() {
    if (this.remainingCount === 0) return false;
    const prefetchedTileCount = this.tiles.length - this.tiles.indexOf(this.currentTile);
    const prefetchedGroupCount = this.groups.length - this.#seenGroupCount;
    return prefetchedTileCount < MIN_PREFETCHED_TILES || prefetchedGroupCount < MIN_PREFETCHED_GROUPS;
  }

  /** Display the grid in `parentElement`. `listeners` has `onCursorChange()` and `onNeedsMoreTiles()`. */
  mount(parentElement, listeners) {
    this.#listeners = listeners;
    parentElement.replaceChildren(this.element);
    this.element.scrollTop = this.#scrollOffset;
  }

  /**
   * Fetch and append the next groups, and return each audit set's review progress.
   *
   * With `shouldReorder`, they replace the groups that the user has not seen. `startImageId` is an image to list first.
   */
  async fetchGroups({ shouldReorder, maxGroupSize, startImageId }) {
    const { lastRequest } = verdictStore;
    await lastRequest;
    const response = await postJson("queue", {
      ...this.filters,
      displayed_ranks: listRanks(this.#getRetainedGroups(shouldReorder)),
      max_group_size: maxGroupSize,
      start_image_id: startImageId,
    });
    const imageIds = response.groups.flatMap((group) => group.tiles).map((tile) => tile.imageId);
    verdictStore.cacheRecords(imageIds, response.verdicts, lastRequest);
    // The user may have seen more groups while the request was pending.
    const retainedGroups = this.#getRetainedGroups(shouldReorder);
    const newGroups = this.#replaceGroupsAfter(retainedGroups, response.groups);
    this.remainingCount = response.remainingCount;
    if (!this.currentTile && newGroups.length > 0) this.moveTo(newGroups[0].tiles[0]);
    return response.progress;
  }

  isVisible(tile) {
    return isMostlyVisible(this.element, tile.element);
  }

  /** Make `tile` current. It may be null. */
  moveTo(tile, { shouldScroll = true, keepsSelection = false } = {}) {
    if (!keepsSelection) this.#setSelection([]);
    this.#selectionAnchor = tile;
    this.#setCurrentTile(tile, shouldScroll);
  }

  /** Select the range from the selection's anchor to `tile`, and make `tile` current. */
  extendSelectionTo(tile) {
    const anchorIndex = this.tiles.indexOf(this.#selectionAnchor ?? tile);
    const tileIndex = this.tiles.indexOf(tile);
    const firstIndex = Math.min(anchorIndex, tileIndex);
    const lastIndex = Math.max(anchorIndex, tileIndex);
    this.#setSelection(this.tiles.slice(firstIndex, lastIndex + 1));
    this.#setCurrentTile(tile, true);
  }

  /** Add `tile` to the selection, or remove it. */
  toggleSelection(tile) {
    // As in a file manager, the first Ctrl-click on another tile also selects the current tile.
    const selection = new Set(tile === this.currentTile ? this.selectedTiles : this.targetTiles);
    if (selection.has(tile)) {
      selection.delete(tile);
    } else {
      selection.add(tile);
    }
    this.#setSelection(selection);
    const lastSelectedTile = [...selection].at(-1);
    this.moveTo(lastSelectedTile ?? tile, { shouldScroll: false, keepsSelection: true });
  }

  selectGroup(group) {
    this.#setSelection(getGroupTargets(group));
    this.moveTo(this.targetTiles[0], { keepsSelection: true });
  }

  /** Select every unreviewed tile from the first tile to the last visible one. */
  selectSeenTiles() {
    const lastVisibleIndex = this.tiles.findLastIndex((tile) => this.isVisible(tile));
    const seenTiles = this.tiles.slice(0, lastVisibleIndex + 1);
    this.#setSelection(seenTiles.filter(isUnreviewed));
    if (this.selectedTiles.size === 0) return;
    this.moveTo(this.targetTiles.at(-1), { shouldScroll: false, keepsSelection: true });
  }

  renderBadges() {
    for (const tile of this.tiles) tile.renderBadge();
  }

  #updateSeenGroupCount() {
    const viewportBottom = this.element.scrollTop + this.element.clientHeight;
    while (this.groups[this.#seenGroupCount]?.element.offsetTop < viewportBottom) {
      this.#seenGroupCount += 1;
    }
    const currentGroupIndex = this.groups.indexOf(this.currentTile?.group);
    this.#seenGroupCount = Math.max(this.#seenGroupCount, currentGroupIndex + 1);
  }

  #getRetainedGroups(shouldReorder) {
    this.#updateSeenGroupCount();
    if (!shouldReorder) return this.groups;
    // One unseen group is retained, so that the next key press never waits for thumbnails.
    return this.groups.slice(0, this.#seenGroupCount + 1);
  }

  /** Replace the groups after `retainedGroups` with `serverGroups`, omitting duplicates. Returns the new groups. */
  #replaceGroupsAfter(retainedGroups, serverGroups) {
    for (const group of this.groups.slice(retainedGroups.length)) group.element.remove();
    const retainedRanks = new Set(listRanks(retainedGroups));
    const newGroups = [];
    for (const serverGroup of serverGroups) {
      const serverTiles = serverGroup.tiles.filter(({ rank }) => !retainedRanks.has(rank));
      if (serverTiles.length > 0) newGroups.push(this.#createGroup(serverTiles, serverGroup.isCluster));
    }
    this.groups = [...retainedGroups, ...newGroups];
    this.tiles = this.groups.flatMap((group) => group.tiles);
    this.element.append(...newGroups.map((group) => group.element));
    return newGroups;
  }

  #createGroup(serverTiles, isCluster) {
    const group = { tiles: [], element: createElement("section", { className: "group" }) };
    for (const serverTile of serverTiles) {
      const tile = this.#tilesByRank.get(serverTile.rank) ?? this.#createTile(serverTile);
      tile.group = group;
      tile.similarOutlier = serverTile.similarOutlier;
      group.tiles.push(tile);
    }
    const headingText = formatCount(group.tiles.length, isCluster ? "similar image" : "image");
    const heading = createElement("button", { className: "heading", title: "Select this group" }, headingText);
    heading.onclick = () => this.selectGroup(group);
    const tileElements = group.tiles.map((tile) => tile.element);
    group.element.append(heading, createElement("div", { className: "group-tiles" }, ...tileElements));
    return group;
  }

  #createTile(serverTile) {
    const tile = new Tile(serverTile);
    tile.element.onclick = (event) => {
      if (event.shiftKey) {
        this.extendSelectionTo(tile);
      } else if (event.ctrlKey || event.metaKey) {
        this.toggleSelection(tile);
      } else {
        // Scrolling would put another tile under the second click of a double click.
        this.moveTo(tile, { shouldScroll: false });
      }
    };
    tile.element.ondblclick = (event) => {
      const isSelecting = event.shiftKey || event.ctrlKey || event.metaKey;
      if (!isSelecting) openImagePage(tile);
    };
    this.#tilesByRank.set(tile.rank, tile);
    return tile;
  }

  #setSelection(tiles) {
    for (const tile of this.selectedTiles) tile.element.ariaPressed = null;
    this.selectedTiles = new Set(tiles);
    for (const tile of this.selectedTiles) tile.element.ariaPressed = "true";
  }

  #setCurrentTile(tile, shouldScroll) {
    if (this.currentTile) {
      this.currentTile.element.ariaCurrent = null;
      this.currentTile.group.element.ariaCurrent = null;
    }
    this.currentTile = tile;
    if (tile) {
      tile.element.ariaCurrent = "true";
      tile.group.element.ariaCurrent = "true";
      if (shouldScroll) this.#scrollToTile(tile);
    }
    this.#updateSeenGroupCount();
    this.#listeners.onCursorChange();
  }

  #scrollToTile(tile) {
    scrollToElement(this.element, tile.group.element);
    if (!this.isVisible(tile)) scrollToElement(this.element, tile.element);
  }
}
