// Download of the review grid as a CSV file.

import { createElement } from "../shared/dom.js";
import { formatCount } from "../shared/format.js";
import { postJson } from "../shared/http.js";
import { verdictStore } from "../shared/verdicts/store.js";

/** Download the images that match `grid`'s filters, in display order, and report the outcome in the verdict store. */
export async function downloadGridCsv(grid) {
  const { lastRequest } = verdictStore;
  await lastRequest;
  const ranks = grid.tiles.map((tile) => tile.rank);
  const imageIds = grid.tiles.map((tile) => tile.imageId);
  try {
    const response = await postJson("download", { ...grid.filters, displayed_ranks: ranks });
    verdictStore.cacheRecords(imageIds, response.verdicts, lastRequest);
    const file = new Blob([response.csv], { type: "text/csv" });
    const link = createElement("a", { href: URL.createObjectURL(file), download: "audit.csv" });
    link.click();
    verdictStore.statusMessage = `Downloaded a CSV of ${formatCount(response.count, "image")}.`;
  } catch (error) {
    verdictStore.errorMessages.push(`The download failed. ${error.message}`);
  }
}
