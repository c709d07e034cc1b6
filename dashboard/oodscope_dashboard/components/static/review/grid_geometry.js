// Sizes and scrolling in the review grid. `container` is the grid's scrolling element.

const BASE_TILE_SIDE_PIXELS = 130; // a tile has at least the area of this square
const BASE_VIEWPORT_WIDTH_PIXELS = 1600; // tiles grow in proportion on wider viewports
const MIN_ASPECT_RATIO = 3 / 4;
const MAX_ASPECT_RATIO = 4 / 3;
const TILE_GAP_PIXELS = 4;
const GROUP_HEADING_HEIGHT_PIXELS = 20;
const MAX_CLIPPED_ROW_FRACTION = 0.25;
const MIN_GROUP_SIZE_LIMIT = 4;
const MAX_GROUP_SIZE_LIMIT = 30;

function clamp(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}

/** Return the tiles' `aspectRatio` and `minWidth` in pixels, for images with `imageAspectRatio` (width / height). */
export function computeTileSize(imageAspectRatio) {
  const aspectRatio = clamp(imageAspectRatio, MIN_ASPECT_RATIO, MAX_ASPECT_RATIO);
  const viewportScale = Math.max(1, innerWidth / BASE_VIEWPORT_WIDTH_PIXELS);
  const minWidth = BASE_TILE_SIDE_PIXELS * Math.sqrt(aspectRatio) * viewportScale;
  return { aspectRatio, minWidth };
}

/** Return how many tiles fit in `container`. No group is larger, so a group verdict applies to visible images. */
export function computeMaxGroupSize(container, { aspectRatio, minWidth }) {
  const { clientWidth, clientHeight } = container;
  const columnCount = Math.max(1, Math.floor((clientWidth - TILE_GAP_PIXELS) / (minWidth + TILE_GAP_PIXELS)));
  const rowHeight = clientWidth / columnCount / aspectRatio;
  const rowCount = Math.floor((clientHeight - GROUP_HEADING_HEIGHT_PIXELS) / rowHeight + MAX_CLIPPED_ROW_FRACTION);
  return clamp(columnCount * rowCount, MIN_GROUP_SIZE_LIMIT, MAX_GROUP_SIZE_LIMIT);
}

/** Return how many pixels of `element` lie above and below `container`. Negative values are margins. */
function measureOverflow(container, element) {
  const containerBounds = container.getBoundingClientRect();
  const elementBounds = element.getBoundingClientRect();
  return {
    above: containerBounds.top - elementBounds.top,
    below: elementBounds.bottom - containerBounds.bottom,
    isTaller: elementBounds.height > containerBounds.height,
  };
}

/** Return whether more than half of `element` is visible in `container`. */
export function isMostlyVisible(container, element) {
  const { above, below } = measureOverflow(container, element);
  return Math.max(above, below) < element.offsetHeight / 2;
}

/** Scroll only `container`, by the smallest distance that shows `element`, or its top if it is too tall. */
export function scrollToElement(container, element) {
  const { above, below, isTaller } = measureOverflow(container, element);
  if (above > 0 || isTaller) {
    container.scrollTop -= above;
  } else if (below > 0) {
    container.scrollTop += below;
  }
}
