// Applies the verdict bar's input to the review grid.

import { formatCount } from "../shared/format.js";
import { VerdictBar } from "../shared/verdicts/bar.js";
import { verdictStore } from "../shared/verdicts/store.js";
import { findNextTileToReview } from "./grid_navigation.js";
import { getGroupTargets } from "./tile.js";

// Unsaved notes by image ID. They are module state, so that they survive a visit to another page.
const draftNotes = new Map();

/** The `VerdictController` of the Review page. It rejects verdicts for images that the user cannot have seen. */
export class ReviewVerdictController {
  #workbench;

  constructor(workbench, componentData) {
    this.#workbench = workbench;
    this.bar = new VerdictBar(this, componentData);
    this.bar.noteInput.oninput = () => {
      const { currentTile } = workbench.grid;
      if (currentTile) draftNotes.set(currentTile.imageId, this.bar.noteInput.value);
    };
  }

  /** Fill the note input with the unsaved note of `tile`, which may be null. */
  restoreDraftNote(tile) {
    this.bar.noteInput.value = draftNotes.get(tile?.imageId) ?? "";
  }

  getTargetElement() {
    return this.#workbench.viewer.element;
  }

  /** Save `record` for the selection, the current group or the current tile, and advance to the next tile. */
  submitVerdict(record, { appliesToGroup }) {
    const { grid } = this.#workbench;
    const tiles = this.#resolveTargetTiles(appliesToGroup);
    if (tiles.length === 0) return;
    this.#saveVerdict(tiles, record);
    grid.moveTo(findNextTileToReview(grid, tiles));
  }

  /** Save `note` if the current tile has a verdict. Otherwise it remains a draft, and is saved with the verdict. */
  submitNote(note) {
    const { currentTile, selectedTiles } = this.#workbench.grid;
    if (!currentTile?.record || selectedTiles.size > 0 || note === currentTile.record.note) return;
    const tiles = this.#resolveTargetTiles(false);
    const record = { verdict: currentTile.record.verdict, label: "", note, clears_note: note === "" };
    if (tiles.length > 0) this.#saveVerdict(tiles, record);
  }

  getStoredNote() {
    const { currentTile, selectedTiles } = this.#workbench.grid;
    return selectedTiles.size > 0 ? "" : (currentTile?.record?.note ?? "");
  }

  /** Undo the latest decision. If it was made in this grid, return to its first tile and restore its note. */
  undoDecision() {
    const { grid } = this.#workbench;
    const decision = verdictStore.undoDecision();
    if (decision?.target.grid !== grid) return;
    const [firstTile] = decision.target.tiles;
    draftNotes.set(firstTile.imageId, decision.record.note);
    this.restoreDraftNote(firstTile);
    grid.moveTo(firstTile);
  }

  /** Return the tiles that a verdict applies to. If the user cannot see them, report why and return none. */
  #resolveTargetTiles(appliesToGroup) {
    const { grid, viewer, loader } = this.#workbench;
    const { currentTile } = grid;
    if (!currentTile) {
      if (loader.isLoading(grid)) this.#reportRejection("the images were still loading");
      return [];
    }
    const isGroupVerdict = appliesToGroup && grid.selectedTiles.size === 0;
    const tiles = isGroupVerdict ? getGroupTargets(currentTile.group) : grid.targetTiles;
    const isLoaded = (tile) => (tile === currentTile ? viewer.isImageDisplayed : tile.thumbnail.complete);
    if (!tiles.every(isLoaded)) {
      this.#reportRejection("an image was still loading");
      return [];
    }
    if (!isGroupVerdict) return tiles;

    const visibleTiles = tiles.filter((tile) => grid.isVisible(tile));
    if (visibleTiles.length === 0) {
      grid.moveTo(currentTile);
      this.#reportRejection("the group was scrolled out of view");
    }
    return visibleTiles;
  }

  #reportRejection(reason) {
    verdictStore.statusMessage = `No verdict was saved, because ${reason}.`;
    this.#workbench.render();
  }

  #saveVerdict(tiles, record) {
    const { grid } = this.#workbench;
    // Existing verdicts are replaced without confirmation only if all of the tiles have the same one.
    const firstVerdict = tiles[0].record?.verdict;
    const isRevision = tiles.every((tile) => tile.record !== null && tile.record.verdict === firstVerdict);
    const seenRecords = {};
    for (const tile of tiles) {
      tile.wasRevised = isRevision;
      if (isRevision) seenRecords[tile.imageId] = tile.record;
    }
    draftNotes.delete(grid.currentTile.imageId);
    this.bar.noteInput.value = "";

    // Copies of one file have the same ID.
    const imageIds = [...new Set(tiles.map((tile) => tile.imageId))];
    const description = tiles.length > 1 ? formatCount(tiles.length, "image") : tiles[0].name;
    verdictStore.submitDecision({ imageIds, description, tiles, grid }, record, seenRecords);
  }
}
