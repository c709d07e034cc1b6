// The large, zoomable view of the current image.

import { createElement, updatePixelation, waitForImage } from "../shared/dom.js";
import { LruCache } from "../shared/lru_cache.js";
import { HeatmapOverlay } from "./heatmap_overlay.js";

const MAX_CACHED_IMAGES = 16;
const MIN_ZOOM_FACTOR = 2; // relative to the size that fits the viewer
const PAN_STEP_FRACTION = 0.25; // of the viewer's size

/** Displays one tile's image. The tile's thumbnail is the placeholder while the image loads. */
export class ImageViewer {
  tile = null;
  heatmap = new HeatmapOverlay();

  #canvas = createElement("div", { className: "viewer-canvas" }); // larger than `element` while zoomed
  #image = null;
  #imagesByUrl = new LruCache(MAX_CACHED_IMAGES);

  constructor() {
    this.element = createElement("div", { className: "image-viewer" }, this.#canvas);
    this.element.onclick = (event) => this.setZoomed(!this.isZoomed, event);
    this.element.onmousemove = (event) => {
      if (this.isZoomed) this.#scrollToPointer(event);
    };
  }

  get isZoomed() {
    return this.element.classList.contains("zoomed");
  }

  /** Whether the image or its placeholder has loaded. */
  get isImageDisplayed() {
    return this.tile !== null && (this.#image.complete || this.tile.thumbnail.complete);
  }

  /** Display `tile` without zoom, or nothing if it is null. */
  setTile(tile) {
    this.tile = tile;
    this.element.classList.remove("zoomed");
    this.#renderImage("large");
  }

  /** Start loading the images of `tiles`. */
  prefetchImages(tiles) {
    for (const tile of tiles) this.#getImage(tile, "large");
  }

  /** Zoom to at least the file's resolution, or zoom out. The zoom centres on `pointerEvent`, if there is one. */
  async setZoomed(isZoomed, pointerEvent = null) {
    const { element, tile } = this;
    if (!tile) return;
    element.classList.toggle("zoomed", isZoomed);
    await this.#renderImage(isZoomed ? "full" : "large");
    if (!this.isZoomed || tile !== this.tile) return;
    const { naturalWidth, naturalHeight } = this.#image;
    const fitScale = Math.min(element.clientWidth / naturalWidth, element.clientHeight / naturalHeight);
    const scale = Math.max(1, MIN_ZOOM_FACTOR * fitScale);
    this.#canvas.style.width = `${naturalWidth * scale}px`;
    this.#canvas.style.height = `${naturalHeight * scale}px`;
    this.#scrollToPointer(pointerEvent);
  }

  /** Scroll the zoomed image one step in direction `{dx, dy}`. */
  pan({ dx, dy }) {
    const { clientWidth, clientHeight } = this.element;
    this.element.scrollBy(dx * clientWidth * PAN_STEP_FRACTION, dy * clientHeight * PAN_STEP_FRACTION);
  }

  /** Return the cached `img` of `tile`, or create one, which starts the download. `size` is a name such as "large". */
  #getImage(tile, size) {
    const url = `${tile.url}?size=${size}`;
    const properties = { src: url, alt: tile.name, className: "viewer-image", draggable: false };
    return this.#imagesByUrl.getOrCreate(url, () => createElement("img", properties));
  }

  async #renderImage(size) {
    const { tile } = this;
    const canvas = this.#canvas;
    canvas.style.cssText = "";
    if (!tile) {
      canvas.replaceChildren();
      return;
    }
    const image = this.#getImage(tile, size);
    this.#image = image;
    canvas.classList.toggle("pixelated", tile.thumbnail.classList.contains("pixelated"));
    canvas.replaceChildren(image, this.heatmap.element);
    if (!image.complete) canvas.prepend(createElement("img", { src: tile.thumbnail.src, alt: "" }));

    await waitForImage(image);
    const isSuperseded = image !== this.#image || tile !== this.tile;
    if (isSuperseded) return;
    updatePixelation(image, canvas);
    canvas.replaceChildren(image, this.heatmap.element);
  }

  /** Scroll in proportion to the pointer's position in the viewer, or to the centre if there is no pointer. */
  #scrollToPointer(pointerEvent) {
    const { element } = this;
    const { left, top, width, height } = element.getBoundingClientRect();
    const hasPosition = Boolean(pointerEvent?.clientX);
    const xFraction = hasPosition ? (pointerEvent.clientX - left) / width : 0.5;
    const yFraction = hasPosition ? (pointerEvent.clientY - top) / height : 0.5;
    element.scrollTo(xFraction * (element.scrollWidth - width), yFraction * (element.scrollHeight - height));
  }
}
