// The current image's name, verdict, explanation and nearest training images.

import { createElement } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";
import { postJson } from "../shared/http.js";
import { createGallery, createTileLink } from "../shared/tiles.js";
import { formatVerdictWithNote } from "../shared/verdicts/format.js";
import { verdictStore } from "../shared/verdicts/store.js";

/** Return `tile.similarOutlier`, or null if that image's OOD verdict has since been undone or changed. */
function getConfirmedSimilarOutlier(tile) {
  const outlier = tile?.similarOutlier;
  if (!outlier) return null;
  if (!verdictStore.isLoaded(outlier.imageId)) return outlier;
  return verdictStore.getRecord(outlier.imageId)?.verdict === "ood" ? outlier : null;
}

/** Displays one tile's details. The explanation is fetched in the background, and never delays the image. */
export class DetailsPanel {
  element = createElement("div", { className: "details-panel" });

  #flagSettings;
  #onExplanationLoad;
  #tile = null;
  #explanationsByRank = new Map();
  #isFetching = false;
  #renderKey = null;

  constructor(flagSettings, onExplanationLoad) {
    this.#flagSettings = flagSettings;
    this.#onExplanationLoad = onExplanationLoad;
  }

  /** The URL of the tile's heatmap. It is null until the explanation has loaded, or if the model has no heatmaps. */
  get heatmapUrl() {
    return this.#explanation?.heatmapUrl ?? null;
  }

  get #explanation() {
    return this.#explanationsByRank.get(this.#tile?.rank);
  }

  setTile(tile) {
    this.#tile = tile;
    this.#fetchExplanation();
  }

  render() {
    const tile = this.#tile;
    const explanation = this.#explanation;
    const similarOutlier = getConfirmedSimilarOutlier(tile);
    const renderKey = JSON.stringify([tile?.rank, Boolean(explanation), tile?.record, similarOutlier?.rank]);
    if (renderKey === this.#renderKey) return;
    this.#renderKey = renderKey;

    this.element.replaceChildren();
    if (!tile) return;
    const flagSuffix = tile.flagged ? "" : " · not flagged";
    this.#appendLine(tile.name, "name");
    this.#appendLine(`${tile.set} · #${formatNumber(tile.rank + 1)}${flagSuffix}`, "title");
    if (tile.record) this.#appendLine(formatVerdictWithNote(tile.record));
    if (tile.prediction) this.#appendLine(`Prediction: ${tile.prediction}`);
    if (explanation?.explanation) this.#appendLine(explanation.explanation, "explanation");
    if (similarOutlier) {
      this.#appendGallery("Not flagged, but similar to this confirmed outlier", "similar-outlier", [similarOutlier]);
    }
    if (explanation) this.#appendGallery("Nearest training images", "nearest", explanation.nearest);
  }

  #appendLine(text, className = "") {
    this.element.append(createElement("div", { className }, text));
  }

  #appendGallery(title, name, serverTiles) {
    this.#appendLine(title, "title");
    const tileLinks = serverTiles.map((serverTile) => createTileLink(serverTile, "eager"));
    this.element.append(createGallery({ name, tileLinks }));
  }

  // Only one request is pending at a time, so tiles that the user passes in the meantime are never requested.
  async #fetchExplanation() {
    const tile = this.#tile;
    if (!tile || this.#isFetching || this.#explanation) return;
    this.#isFetching = true;
    try {
      const explanation = await postJson("explanation", { flag_settings: this.#flagSettings, rank: tile.rank });
      this.#explanationsByRank.set(tile.rank, explanation);
    } catch {
      // The panel works without an explanation, and the request is retried when the tile is next displayed.
    }
    this.#isFetching = false;
    if (tile !== this.#tile) this.#fetchExplanation();
    this.#onExplanationLoad();
  }
}
