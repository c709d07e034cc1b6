// Keeps the workbench's grid filled, and in the server's order.

import { waitForAnimationFrame } from "../shared/dom.js";
import { computeMaxGroupSize } from "./grid_geometry.js";

const HTTP_CONFLICT = 409; // the server no longer has the study snapshot that the filters refer to

/** Fetches groups for the workbench's displayed grid, with at most one pending request for each grid. */
export class GridLoader {
  /** Whether verdicts have changed since the order was last requested. */
  isOrderStale = false;
  errorMessage = "";

  #workbench;
  #loadingGrids = new Set();

  constructor(workbench) {
    this.#workbench = workbench;
  }

  get isIdle() {
    return this.#loadingGrids.size === 0;
  }

  isLoading(grid) {
    return this.#loadingGrids.has(grid);
  }

  async waitUntilLoaded(grid) {
    while (this.isLoading(grid)) await waitForAnimationFrame();
  }

  /** Fetch until the displayed grid is up to date and has enough tiles. `startImageId` is an image to list first. */
  async loadTiles(startImageId) {
    const workbench = this.#workbench;
    const { grid } = workbench;
    if (this.isLoading(grid)) return;
    this.#loadingGrids.add(grid);
    try {
      while (this.#needsRequest(grid)) {
        // The group size depends on the grid's size, which is zero until it has been laid out.
        if (grid.element.clientHeight === 0) {
          await waitForAnimationFrame();
          continue;
        }
        const shouldReorder = this.isOrderStale;
        this.isOrderStale = false;
        const maxGroupSize = computeMaxGroupSize(grid.element, workbench.tileSize);
        workbench.auditSetList.progressBySet = await grid.fetchGroups({ shouldReorder, maxGroupSize, startImageId });
        this.errorMessage = "";
        workbench.render();
      }
    } catch (error) {
      this.errorMessage = `The images could not be loaded. ${error.message}`;
      // A rerun supplies the filters for the current snapshot.
      if (error.status === HTTP_CONFLICT) workbench.emit("stale", {});
    }
    this.#loadingGrids.delete(grid);
    workbench.render();
  }

  #needsRequest(grid) {
    const isDisplayed = grid === this.#workbench.grid && this.#workbench.element.isConnected;
    return isDisplayed && (this.isOrderStale || grid.needsMoreTiles);
  }
}
