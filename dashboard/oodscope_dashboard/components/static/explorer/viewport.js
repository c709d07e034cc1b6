// The mapping between a scatter plot's data coordinates and its pixels.

const MIN_ZOOM = 0.5;
const MAX_ZOOM = 2000;

function computeBounds(points) {
  const bounds = { minX: Infinity, maxX: -Infinity, minY: Infinity, maxY: -Infinity };
  for (let index = 0; index < points.length; index += 2) {
    bounds.minX = Math.min(bounds.minX, points[index]);
    bounds.maxX = Math.max(bounds.maxX, points[index]);
    bounds.minY = Math.min(bounds.minY, points[index + 1]);
    bounds.maxY = Math.max(bounds.maxY, points[index + 1]);
  }
  return bounds;
}

/** Fits `points` (interleaved x and y) into an area, `padding` pixels from its edges. The y axis points up. */
export class Viewport {
  width = 1;
  height = 1;
  zoom = 1;
  #bounds;
  #padding;
  #center;

  constructor(points, padding) {
    this.#bounds = computeBounds(points);
    this.#padding = padding;
    this.reset();
  }

  reset() {
    const { minX, maxX, minY, maxY } = this.#bounds;
    this.zoom = 1;
    this.#center = [(minX + maxX) / 2, (minY + maxY) / 2];
  }

  /** The pixels per data unit, as [x, y]. */
  get scales() {
    const { minX, maxX, minY, maxY } = this.#bounds;
    const scaleX = Math.max(1, this.width - 2 * this.#padding) / (maxX - minX || 1);
    const scaleY = Math.max(1, this.height - 2 * this.#padding) / (maxY - minY || 1);
    return [this.zoom * scaleX, -this.zoom * scaleY];
  }

  toPixels([x, y]) {
    const [scaleX, scaleY] = this.scales;
    return [this.width / 2 + scaleX * (x - this.#center[0]), this.height / 2 + scaleY * (y - this.#center[1])];
  }

  toData([x, y]) {
    const [scaleX, scaleY] = this.scales;
    return [this.#center[0] + (x - this.width / 2) / scaleX, this.#center[1] + (y - this.height / 2) / scaleY];
  }

  /** Pan so that the data coordinates `point` are at the pixel `position`. */
  movePoint(point, position) {
    const [x, y] = this.toData(position);
    this.#center = [this.#center[0] + point[0] - x, this.#center[1] + point[1] - y];
  }

  /** Multiply the zoom by `factor`, keeping the point at the pixel `position` fixed. */
  zoomAt(factor, position = [this.width / 2, this.height / 2]) {
    const point = this.toData(position);
    this.zoom = Math.min(Math.max(this.zoom * factor, MIN_ZOOM), MAX_ZOOM);
    this.movePoint(point, position);
  }
}
