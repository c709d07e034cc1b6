// Which tile becomes current after an arrow key or a verdict.

import { isUnreviewed } from "./tile.js";

const NO_VERDICT = ""; // the value in `filters.verdicts` that matches unreviewed images

function getColumnCount(group) {
  const tileContainer = group.element.querySelector(".group-tiles");
  return getComputedStyle(tileContainer).gridTemplateColumns.split(" ").length;
}

/** Return the tile one row below (`rowStep` 1) or above (-1) the current tile, crossing into adjacent groups. */
function findTileInAdjacentRow({ groups, currentTile }, rowStep) {
  const { group } = currentTile;
  const columnCount = getColumnCount(group);
  const indexInGroup = group.tiles.indexOf(currentTile);
  const column = indexInGroup % columnCount;
  const countRows = ({ tiles }) => Math.ceil(tiles.length / columnCount);
  // A group's last row may be too short to have this column.
  const getTileInRow = ({ tiles }, row) => tiles[row * columnCount + column] ?? tiles.at(-1);

  const targetRow = Math.floor(indexInGroup / columnCount) + rowStep;
  if (targetRow >= 0 && targetRow < countRows(group)) return getTileInRow(group, targetRow);
  const adjacentGroup = groups[groups.indexOf(group) + rowStep];
  if (!adjacentGroup) return currentTile;
  const nearestRow = rowStep > 0 ? 0 : countRows(adjacentGroup) - 1;
  return getTileInRow(adjacentGroup, nearestRow);
}

/** Return the current tile's neighbour in direction `{dx, dy}`, or the current tile itself at either end of `grid`. */
export function findAdjacentTile(grid, { dx, dy }) {
  const { tiles, currentTile } = grid;
  if (!currentTile) return dx + dy < 0 ? tiles.at(-1) : tiles[0];
  if (dy !== 0) return findTileInAdjacentRow(grid, dy);
  return tiles[tiles.indexOf(currentTile) + dx] ?? currentTile;
}

/** Return the tile to review after a verdict for `decidedTiles`, or null if no loaded tile is left. */
export function findNextTileToReview(grid, decidedTiles) {
  const { tiles, currentTile, followingTiles } = grid;
  const isRevising = !grid.filters.verdicts.includes(NO_VERDICT) || decidedTiles.every((tile) => tile.wasRevised);
  if (isRevising) return followingTiles.find((tile) => !decidedTiles.includes(tile)) ?? currentTile;

  const { group } = currentTile;
  const followingUnreviewedTiles = followingTiles.filter(isUnreviewed);
  const nextTile =
    followingUnreviewedTiles.find((tile) => tile.group === group) ??
    group.tiles.find(isUnreviewed) ??
    followingUnreviewedTiles[0];
  if (nextTile) return nextTile;
  // Wrap around to skipped images only when the server has no more.
  if (grid.remainingCount > 0) return null;
  return tiles.find(isUnreviewed) ?? null;
}
