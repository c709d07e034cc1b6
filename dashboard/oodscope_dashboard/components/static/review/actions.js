// The Review page's shortcuts and their help text. The verdict shortcuts belong to the verdict bar.

import { createElement } from "../shared/dom.js";
import { openImagePage } from "../shared/navigation.js";

const DIRECTIONS_BY_KEY = {
  j: { dx: 1, dy: 0 },
  k: { dx: -1, dy: 0 },
  ArrowRight: { dx: 1, dy: 0 },
  ArrowLeft: { dx: -1, dy: 0 },
  ArrowDown: { dx: 0, dy: 1 },
  ArrowUp: { dx: 0, dy: -1 },
};

const SHORTCUT_HELP = [
  ["O, I, U", "Mark as OOD, ID or unsure. With Shift, mark the group's unreviewed images."],
  ["L, N", "Enter a class name or a note. Enter or Escape leaves the field."],
  ["Arrows, J, K", "Move between images. With Shift, extend the selection."],
  ["X, G", "Select this image or its group. Ctrl-click and Shift-click also select."],
  ["A", "Select all unreviewed images, from the first to the last visible one."],
  ["B", "Show the next audit set."],
  ["V", "Open the image in the Explorer. A double click does the same."],
  ["Escape", "Zoom out, clear the selection or leave the search."],
];

/** Build the actions of `workbench` that have a button, by name. */
export function buildButtonActions(workbench) {
  return {
    findSimilar: { key: "f", label: "Find similar", run: () => workbench.searchBySimilarity() },
    zoom: { key: "e", label: "Zoom", run: () => workbench.viewer.setZoomed(!workbench.viewer.isZoomed) },
    heatmap: { key: "h", label: "Heatmap", run: () => workbench.toggleHeatmap() },
    download: { key: "d", label: "Download", run: () => workbench.downloadCsv() },
  };
}

/** Build the list of the actions of `workbench` that have only a shortcut. */
export function buildKeyboardActions(workbench) {
  function requireCurrentTile(callback) {
    return () => {
      const { currentTile } = workbench.grid;
      if (currentTile) callback(currentTile);
    };
  }

  const moveActions = Object.entries(DIRECTIONS_BY_KEY).map(([key, direction]) => ({
    key,
    allowsKeyRepeat: true,
    run: (event) => workbench.handleDirectionKey(direction, event),
  }));
  return [
    ...moveActions,
    { key: "x", run: requireCurrentTile((tile) => workbench.grid.toggleSelection(tile)) },
    { key: "g", run: requireCurrentTile((tile) => workbench.grid.selectGroup(tile.group)) },
    { key: "a", run: () => workbench.grid.selectSeenTiles() },
    { key: "v", run: requireCurrentTile(openImagePage) },
    { key: "s", run: () => workbench.searchInput.select() },
    { key: "b", run: () => workbench.auditSetList.selectNext() },
    { key: "Escape", run: () => workbench.handleEscapeKey() },
  ];
}

/** Create the collapsible list of shortcuts. */
export function createShortcutHelp() {
  const list = createElement("dl");
  for (const [keys, description] of SHORTCUT_HELP) {
    list.append(createElement("dt", {}, keys), createElement("dd", {}, description));
  }
  return createElement("details", {}, createElement("summary", {}, "Keys"), list);
}
