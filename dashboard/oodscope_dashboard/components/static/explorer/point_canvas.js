// Draws every point of a scatter plot into a pixel buffer, which is fast for a million points and needs no GPU.

import { createElement } from "../shared/dom.js";

const UNSELECTED_COLOR = "#8a8a8a48";
// Each point covers about this fraction of the canvas divided by the number of points.
const COVERED_AREA_FRACTION = 0.12;
const MAX_RADIUS_PIXELS = 3.5;
// Fewer points are drawn at double resolution, which smooths their edges.
const MAX_SUPERSAMPLED_POINT_COUNT = 50_000;
const HIT_RADIUS_PIXELS = 8;
// A depth has the layer in its two highest bits, and below them a hash, so that neither set hides the other.
const LAYER_SHIFT_BITS = 30;
const UNSELECTED_LAYER = 1;
const BACKGROUND_LAYER = 2;
const FOREGROUND_LAYER = 3;
const HASH_MULTIPLIER = 0x9e3779b1;

/** Convert "#rrggbb" or "#rrggbbaa" to the value of a pixel in `ImageData`. */
function packColor(color) {
  const channels = color.padEnd(9, "f").match(/\w\w/g);
  const bytes = Uint8Array.from(channels, (channel) => parseInt(channel, 16));
  return new Uint32Array(bytes.buffer)[0];
}

/** Return the buffer offsets of the pixels within `radius` of a centre, in a buffer of `width` pixels per row. */
function listDiscOffsets(radius, width) {
  const offsets = [];
  const extent = Math.floor(radius);
  for (let y = -extent; y <= extent; y++) {
    for (let x = -extent; x <= extent; x++) {
      if (Math.hypot(x, y) <= radius) offsets.push(y * width + x);
    }
  }
  return Int32Array.from(offsets);
}

export class PointCanvas {
  element = createElement("canvas");
  #pixelRatio = 1;
  #pointIndices = new Int32Array(); // the topmost point at each pixel, or -1

  /** Draw `points`. `colors` has a `legend` and each point's index in it (`codes`). `mask` has one bit per point. */
  draw(points, viewport, colors, mask) {
    const pointCount = points.length / 2;
    this.#pixelRatio = pointCount <= MAX_SUPERSAMPLED_POINT_COUNT ? 2 : 1;
    const width = Math.max(1, Math.round(viewport.width * this.#pixelRatio));
    const height = Math.max(1, Math.round(viewport.height * this.#pixelRatio));
    Object.assign(this.element, { width, height });
    this.#findTopmostPoints(points, viewport, colors, mask);

    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    const palette = Uint32Array.from(colors.legend, ({ color }) => packColor(color));
    const unselectedColor = packColor(UNSELECTED_COLOR);
    const pointIndices = this.#pointIndices;
    for (let pixelIndex = 0; pixelIndex < pixels.length; pixelIndex++) {
      const index = pointIndices[pixelIndex];
      if (index < 0) continue;
      const isSelected = (mask[index >> 3] >> (index & 7)) & 1;
      pixels[pixelIndex] = isSelected ? palette[colors.codes[index]] : unselectedColor;
    }
    this.element.getContext("2d").putImageData(image, 0, 0);
  }

  /** Return the index of the visible point that is nearest to the pixel position, or -1 if none is near. */
  findPoint([x, y]) {
    const { width, height } = this.element;
    const centerX = Math.round(x * this.#pixelRatio);
    const centerY = Math.round(y * this.#pixelRatio);
    const radius = HIT_RADIUS_PIXELS * this.#pixelRatio;
    let nearestIndex = -1;
    let nearestDistance = radius;
    for (let row = Math.max(0, centerY - radius); row < Math.min(height, centerY + radius); row++) {
      for (let column = Math.max(0, centerX - radius); column < Math.min(width, centerX + radius); column++) {
        const index = this.#pointIndices[row * width + column];
        const distance = Math.hypot(column - centerX, row - centerY);
        if (index >= 0 && distance < nearestDistance) {
          nearestIndex = index;
          nearestDistance = distance;
        }
      }
    }
    return nearestIndex;
  }

  #findTopmostPoints(points, viewport, { legend, codes }, mask) {
    const { width, height } = this.element;
    const pointCount = points.length / 2;
    const pointArea = (COVERED_AREA_FRACTION * viewport.width * viewport.height * viewport.zoom) / pointCount;
    const radius = Math.min(Math.sqrt(pointArea), MAX_RADIUS_PIXELS) * this.#pixelRatio;
    const offsets = listDiscOffsets(radius, width);
    const margin = Math.floor(radius);
    const [scaleX, scaleY] = viewport.scales.map((scale) => scale * this.#pixelRatio);
    const [originX, originY] = viewport.toPixels([0, 0]).map((pixels) => pixels * this.#pixelRatio);
    const layers = Uint8Array.from(legend, ({ isBackground }) => (isBackground ? BACKGROUND_LAYER : FOREGROUND_LAYER));
    const depths = new Uint32Array(width * height);
    const pointIndices = new Int32Array(width * height).fill(-1);
    for (let index = 0; index < pointCount; index++) {
      const x = Math.floor(originX + scaleX * points[2 * index]);
      const y = Math.floor(originY + scaleY * points[2 * index + 1]);
      if (x < margin || y < margin || x >= width - margin || y >= height - margin) continue;
      const isSelected = (mask[index >> 3] >> (index & 7)) & 1;
      const layer = isSelected ? layers[codes[index]] : UNSELECTED_LAYER;
      const hash = Math.imul(index, HASH_MULTIPLIER) >>> (32 - LAYER_SHIFT_BITS);
      const depth = ((layer << LAYER_SHIFT_BITS) | hash) >>> 0;
      for (let offsetIndex = 0; offsetIndex < offsets.length; offsetIndex++) {
        const pixelIndex = y * width + x + offsets[offsetIndex];
        if (depth > depths[pixelIndex]) {
          depths[pixelIndex] = depth;
          pointIndices[pixelIndex] = index;
        }
      }
    }
    this.#pointIndices = pointIndices;
  }
}
