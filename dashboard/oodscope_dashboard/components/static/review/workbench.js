// The Review page's root view, which connects the grid, the viewer, the details panel and the verdict bar.

import { bindShortcuts, createActionButton, createTextInput } from "../shared/controls.js";
import { createElement } from "../shared/dom.js";
import { formatCount, formatNumber } from "../shared/format.js";
import { LruCache } from "../shared/lru_cache.js";
import { verdictStore } from "../shared/verdicts/store.js";
import { buildButtonActions, buildKeyboardActions, createShortcutHelp } from "./actions.js";
import { AuditSetList } from "./audit_set_list.js";
import { monitorFileChanges } from "./change_monitor.js";
import { downloadGridCsv } from "./csv_download.js";
import { DetailsPanel } from "./details_panel.js";
import { TileGrid } from "./grid.js";
import { computeTileSize } from "./grid_geometry.js";
import { GridLoader } from "./grid_loader.js";
import { findAdjacentTile } from "./grid_navigation.js";
import { ImageViewer } from "./image_viewer.js";
import { isUnreviewed } from "./tile.js";
import { ReviewVerdictController } from "./verdict_controller.js";

const SEARCH_DEBOUNCE_MS = 250;
const REORDER_DEBOUNCE_MS = 200;
const PREFETCHED_IMAGE_COUNT = 4;
const MAX_CACHED_GRIDS = 4;

// Module state, so that a user who visits another page returns to the same tile.
const gridsByFilters = new LruCache(MAX_CACHED_GRIDS);

/** Return the tiles that are likely to become current next: the following few, and the start of the next group. */
function listUpcomingTiles({ currentTile, followingTiles }) {
  const upcomingTiles = followingTiles.slice(0, PREFETCHED_IMAGE_COUNT);
  const nextGroupTile = followingTiles.find((tile) => tile.group !== currentTile.group && isUnreviewed(tile));
  if (nextGroupTile) upcomingTiles.push(nextGroupTile);
  return upcomingTiles;
}

/** Handles input in the browser, so that a key press applies to the displayed image even during a rerun. */
export class Workbench {
  element = createElement("div", { className: "review" });
  /** The displayed grid: the review queue, or search results. */
  grid = null;
  viewer = null;
  tileSize = null;
  loader = new GridLoader(this);
  auditSetList = new AuditSetList((names) => this.emit("select_sets", { names }));

  #component = null;
  #queueGrid = null;
  #detailsPanel = null;
  #verdictController;
  #heatmapButton;
  #gridStatus = createElement("div", { className: "grid-status" });
  #gridSlot = createElement("div", { className: "grid-slot" });
  #viewerSlot = createElement("div", { className: "viewer-slot" });
  #detailsSlot = createElement("div", { className: "details-slot" });

  constructor(componentData) {
    this.#verdictController = new ReviewVerdictController(this, componentData);
    this.searchInput = createTextInput({
      ariaLabel: "Search by name",
      placeholder: "Search by name (S)",
      onEnter: () => this.#searchByName(),
      onEscape: () => this.#exitSearch(),
    });
    this.searchInput.oninput = this.#debounce(() => this.#searchByName(), SEARCH_DEBOUNCE_MS);

    const buttonActions = buildButtonActions(this);
    this.#buildLayout(buttonActions);
    bindShortcuts(this.element, [...Object.values(buttonActions), ...buildKeyboardActions(this)]);

    const getFlagSettings = () => this.#queueGrid.filters.flag_settings;
    monitorFileChanges(this.element, getFlagSettings, () => this.emit("stale", {}));

    const scheduleReorder = this.#debounce(() => this.loader.loadTiles(), REORDER_DEBOUNCE_MS);
    verdictStore.statusMessage = "";
    verdictStore.onChange = () => {
      this.loader.isOrderStale = true;
      scheduleReorder();
      this.render();
    };
  }

  /** Apply the data of a Streamlit rerun. The grid and the viewer are replaced only if the filters have changed. */
  update(component) {
    const { filters, auditSets, hasHeatmaps, aspectRatio, studyId } = component.data;
    verdictStore.setStudyId(studyId);
    this.#component = component;
    this.auditSetList.update(auditSets, filters.sets);
    this.#heatmapButton.hidden = !hasHeatmaps;
    const filtersKey = JSON.stringify(filters);
    if (filtersKey === JSON.stringify(this.#queueGrid?.filters)) return;

    this.tileSize = computeTileSize(aspectRatio);
    this.element.style.setProperty("--aspect-ratio", this.tileSize.aspectRatio);
    this.element.style.setProperty("--min-tile-width", `${this.tileSize.minWidth}px`);
    this.viewer = new ImageViewer();
    this.#viewerSlot.replaceChildren(this.viewer.element);
    this.#detailsPanel = new DetailsPanel(filters.flag_settings, () => this.#renderExplanation());
    this.#detailsSlot.replaceChildren(this.#detailsPanel.element);
    this.searchInput.value = "";

    const startImageId = this.#getImageIdToResume(filters);
    this.#queueGrid = gridsByFilters.getOrCreate(filtersKey, () => new TileGrid(filters));
    this.#showGrid(this.#queueGrid, startImageId);
  }

  /** Send an event to Python, which reruns the page. */
  emit(eventName, value) {
    if (this.element.isConnected) this.#component.setTriggerValue(eventName, value);
  }

  /** Move the cursor or extend the selection in `direction`. Arrow keys pan a zoomed image instead. */
  handleDirectionKey(direction, event) {
    if (this.viewer.isZoomed && event.key.startsWith("Arrow")) {
      this.viewer.pan(direction);
      return;
    }
    const tile = findAdjacentTile(this.grid, direction);
    if (!tile) return;
    if (event.shiftKey) {
      this.grid.extendSelectionTo(tile);
    } else {
      this.grid.moveTo(tile, { keepsSelection: true });
    }
  }

  handleEscapeKey() {
    if (this.viewer.isZoomed) {
      this.viewer.setZoomed(false);
    } else if (this.grid.selectedTiles.size > 0) {
      this.grid.moveTo(this.grid.currentTile, { shouldScroll: false });
    } else {
      this.#exitSearch();
    }
  }

  searchBySimilarity() {
    const { currentTile } = this.grid;
    if (!currentTile) return;
    this.searchInput.value = "";
    const filters = { ...this.#queueGrid.filters, similar_to: currentTile.rank };
    this.#showGrid(new TileGrid(filters, currentTile));
  }

  toggleHeatmap() {
    const { heatmap } = this.viewer;
    heatmap.isEnabled = !heatmap.isEnabled && this.#component.data.hasHeatmaps;
    this.render();
  }

  async downloadCsv() {
    const { grid, loader } = this;
    // Refresh the grid first, so that the file lists the same images as the grid.
    loader.isOrderStale = true;
    loader.loadTiles();
    await loader.waitUntilLoaded(grid);
    await downloadGridCsv(grid);
    this.render();
  }

  render() {
    const { loader } = this;
    const hasError = loader.errorMessage !== "";
    this.#verdictController.bar.render();
    this.auditSetList.render();
    this.#renderExplanation();
    this.grid.renderBadges();
    this.#gridStatus.textContent = this.#formatGridStatus();
    this.#gridStatus.classList.toggle("error", hasError);
    this.#heatmapButton.ariaPressed = String(this.viewer.heatmap.isEnabled);
    const isReady = loader.isIdle && (hasError || !loader.isOrderStale);
    this.element.toggleAttribute("data-ready", isReady);
  }

  #buildLayout({ findSimilar, zoom, heatmap, download }) {
    const gridToolbar = createElement("div", { className: "toolbar" });
    gridToolbar.append(this.searchInput, createActionButton(download), createShortcutHelp());
    const gridColumn = createElement("div", { className: "grid-column" });
    gridColumn.append(gridToolbar, this.#gridStatus, this.#gridSlot);

    this.#heatmapButton = createActionButton(heatmap);
    const imageToolbar = createElement("div", { className: "toolbar" });
    imageToolbar.append(createActionButton(findSimilar), createActionButton(zoom), this.#heatmapButton);
    const sideColumn = createElement("div", { className: "side-panel" });
    sideColumn.append(this.#verdictController.bar.element, imageToolbar, this.#detailsSlot);

    const columns = createElement("div", { className: "review-columns" }, gridColumn, this.#viewerSlot, sideColumn);
    this.element.append(this.auditSetList.element, columns);
  }

  /** Return a debounced version of `callback`, which does nothing once the workbench is unmounted. */
  #debounce(callback, delayMs) {
    let timer;
    return () => {
      clearTimeout(timer);
      timer = setTimeout(() => {
        if (this.element.isConnected) callback();
      }, delayMs);
    };
  }

  /** Return the current image's ID if the study was reloaded: ranks change, but the cursor should not move. */
  #getImageIdToResume(newFilters) {
    const snapshotId = newFilters.flag_settings.snapshot_id;
    const isReloaded = this.#queueGrid && this.#queueGrid.filters.flag_settings.snapshot_id !== snapshotId;
    if (!isReloaded) return undefined;
    const currentTile = this.grid.currentTile ?? this.#queueGrid.currentTile;
    return currentTile?.imageId;
  }

  #showGrid(grid, startImageId) {
    this.grid = grid;
    grid.mount(this.#gridSlot, {
      onCursorChange: () => this.#handleCursorChange(),
      onNeedsMoreTiles: () => this.loader.loadTiles(),
    });
    this.loader.isOrderStale = true;
    this.loader.loadTiles(startImageId);
    this.#handleCursorChange();
  }

  #handleCursorChange() {
    const { grid, viewer, loader } = this;
    if (grid.currentTile !== viewer.tile) {
      this.#verdictController.restoreDraftNote(grid.currentTile);
      viewer.setTile(grid.currentTile);
      this.#detailsPanel.setTile(grid.currentTile);
    }
    viewer.prefetchImages(listUpcomingTiles(grid));
    if (grid.needsMoreTiles && !loader.errorMessage) loader.loadTiles();
    this.render();
  }

  #searchByName() {
    const search = this.searchInput.value.trim();
    if (search === this.grid.filters.search) return;
    const grid = search ? new TileGrid({ ...this.#queueGrid.filters, search }) : this.#queueGrid;
    this.#showGrid(grid);
  }

  #exitSearch() {
    this.searchInput.value = "";
    if (this.grid !== this.#queueGrid) this.#showGrid(this.#queueGrid);
  }

  #renderExplanation() {
    this.viewer.heatmap.render(this.#detailsPanel.heatmapUrl);
    this.#detailsPanel.render();
  }

  #formatGridStatus() {
    const { tiles, remainingCount, selectedTiles, filters, queryTile, currentTile } = this.grid;
    if (this.loader.errorMessage) return this.loader.errorMessage;
    if (remainingCount === Infinity) return "Loading…";
    if (selectedTiles.size > 0) {
      return `${formatNumber(selectedTiles.size)} selected. A verdict applies to all. Escape deselects.`;
    }
    if (queryTile) return `Most similar to ${queryTile.name}, flagged or not. Escape returns.`;
    if (filters.search) {
      const matchCount = tiles.length + remainingCount;
      return `${formatCount(matchCount, "name")} containing “${filters.search}”. Escape returns.`;
    }
    if (currentTile || !this.loader.isIdle) return "Shift+O or Shift+I marks the whole group.";
    return "No more images match the filters.";
  }
}
