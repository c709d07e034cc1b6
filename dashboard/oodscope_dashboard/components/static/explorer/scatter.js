// One scatter plot of the pool's images, with lasso, zoom, hover preview and lines to an image's neighbours.

import { createElement, updatePixelation } from "../shared/dom.js";
import { roundToResolution } from "./columns.js";
import { bindDrag, createButton, createSvg, getPointerPosition } from "./elements.js";
import { PointCanvas } from "./point_canvas.js";
import { isSamePlot, setLasso } from "./selection.js";
import { Viewport } from "./viewport.js";

const PADDING_PIXELS = 24;
const MAX_LASSO_VERTEX_COUNT = 64; // which limits the URL's length
const MIN_VERTEX_SPACING_PIXELS = 4;
const BUTTON_ZOOM_FACTOR = 1.6;
const WHEEL_ZOOM_RATE = 0.002; // per pixel of scrolling
const HOVER_DELAY_MS = 60;
const TOOLTIP_OFFSET_PIXELS = 14;
const TOOLTIP_SIZE_PIXELS = 170;
const ESTIMATION_NEIGHBOR_COUNT = 5;
const PROJECTION_STATUS = "Computing the UMAP projection. The first one can take a few minutes.";
const PERCENTILE_TICKS = [0, 50, 100];

function computeMedian(values) {
  return values.toSorted((first, second) => first - second)[Math.floor(values.length / 2)];
}

/** Remove the vertices that contribute the least area, until at most `MAX_LASSO_VERTEX_COUNT` remain. */
function simplifyPolygon(polygon) {
  const vertices = [...polygon];
  while (vertices.length > MAX_LASSO_VERTEX_COUNT) {
    const areas = vertices.map(([x, y], index) => {
      const [previousX, previousY] = vertices.at(index - 1);
      const [nextX, nextY] = vertices[(index + 1) % vertices.length];
      return Math.abs((previousX - x) * (nextY - y) - (nextX - x) * (previousY - y));
    });
    vertices.splice(areas.indexOf(Math.min(...areas)), 1);
  }
  return vertices;
}

export class ScatterView {
  /** The mapping between data coordinates and pixels, or null while the points are loading. */
  viewport = null;
  #explorer;
  #plot = null;
  #points = null;
  #appearance = null; // {colors, mask}
  #image = null; // the server's description of the image in the side panel
  #draftLasso = null; // the pixel positions of the lasso that is being drawn
  #isDrawRequested = false;
  #hoverTimer;
  #canvas = new PointCanvas();
  #overlay = createSvg("svg");
  #area = createElement("div", { className: "plot-area" }, this.#canvas.element, this.#overlay);
  #caption = createElement("figcaption");
  #status = createElement("div", { className: "plot-status" });
  #tooltip = createElement("div", { className: "point-tooltip", hidden: true });
  #panButton = createButton("Pan", () => this.#togglePanning(), { ariaPressed: "false", title: "Or drag with Shift" });

  constructor(explorer, name) {
    this.#explorer = explorer;
    const tools = createElement("div", { className: "plot-tools" }, this.#panButton, ...this.#createZoomButtons());
    const header = createElement("header", {}, this.#caption, tools);
    this.element = createElement("figure", { className: "scatter" }, header, this.#area, this.#status, this.#tooltip);
    this.element.dataset.name = name;
    this.element.view = this;
    bindDrag(this.#area, (position, event) => this.#startDrag(position, event));
    this.#area.addEventListener("wheel", (event) => this.#zoomWithWheel(event), { passive: false });
    this.#area.onpointermove = (event) => this.#schedulePreview(event);
    this.#area.onpointerleave = () => this.#hidePreview();
    new ResizeObserver(() => this.#draw()).observe(this.#area);
  }

  /** Display `plot`, or hide the view if it is null. Resolves when its points have loaded. */
  async loadPlot(plot, caption) {
    const pointsPromise = plot && this.#explorer.client.fetchPoints(plot);
    const isUnchanged = pointsPromise === this.#plot?.pointsPromise;
    this.element.hidden = !plot;
    this.#caption.textContent = caption;
    this.#caption.title = caption;
    if (!isUnchanged) {
      this.#plot = { definition: plot, pointsPromise };
      this.#points = null;
      this.#appearance = null;
      this.viewport = null;
      this.#area.classList.add("loading");
      this.#status.textContent = plot && "model" in plot ? PROJECTION_STATUS : "Loading…";
    }
    const points = await pointsPromise;
    if (!points || this.#points || pointsPromise !== this.#plot.pointsPromise) return;
    this.#points = points;
    this.viewport = new Viewport(points, PADDING_PIXELS);
  }

  /** Draw the loaded points in `colors`, and dim those whose bit in `mask` is 0. */
  renderPoints(colors, mask) {
    this.#appearance = { colors, mask };
    this.#draw();
  }

  /** Draw the current lasso, and lines from `image` (which may be null) to its neighbours. */
  renderImage(image) {
    this.#image = image;
    this.#drawOverlay();
  }

  #draw() {
    if (!this.#points || !this.#appearance) return;
    Object.assign(this.viewport, { width: this.#area.clientWidth, height: this.#area.clientHeight });
    this.#canvas.draw(this.#points, this.viewport, this.#appearance.colors, this.#appearance.mask);
    this.#area.classList.remove("loading");
    this.#status.textContent = "";
    this.#drawOverlay();
  }

  #requestDraw() {
    if (this.#isDrawRequested) return;
    this.#isDrawRequested = true;
    requestAnimationFrame(() => {
      this.#isDrawRequested = false;
      this.#draw();
    });
  }

  #drawOverlay() {
    if (!this.viewport) return;
    const { definition } = this.#plot;
    const lasso = this.#explorer.state.select.lassos?.find(({ plot }) => isSamePlot(plot, definition));
    const outline = this.#draftLasso ?? lasso?.vertices.map((vertex) => this.viewport.toPixels(vertex));
    const shapes = "first" in definition ? this.#createPercentileAxes() : [];
    if (outline) shapes.push(createSvg("polygon", { class: "lasso", points: outline.join(" ") }));
    if (this.#image) shapes.push(...this.#createNeighborLines());
    this.#overlay.replaceChildren(...shapes);
  }

  #createPercentileAxes() {
    const { viewport } = this;
    const diagonal = [viewport.toPixels([0, 0]), viewport.toPixels([100, 100])];
    const shapes = [createSvg("polyline", { class: "guide", points: diagonal.join(" ") })];
    for (const tick of PERCENTILE_TICKS) {
      const [x, y] = viewport.toPixels([tick, tick]);
      shapes.push(createSvg("text", { x, y: viewport.height - 4, "text-anchor": "middle" }, String(tick)));
      shapes.push(createSvg("text", { x: 1, y: y + 4 }, String(tick)));
    }
    return shapes;
  }

  #getPointPosition(poolIndex) {
    return this.viewport.toPixels(this.#points.subarray(2 * poolIndex, 2 * poolIndex + 2));
  }

  #createNeighborLines() {
    const { poolIndex, poolNeighbors } = this.#image;
    const positions = poolNeighbors.map((tile) => this.#getPointPosition(tile.poolIndex));
    // An image outside the pool has no point. The median of its neighbours, unlike the mean, lies in a cluster.
    const nearestPositions = positions.slice(0, ESTIMATION_NEIGHBOR_COUNT);
    const estimateCoordinate = (axis) => computeMedian(nearestPositions.map((position) => position[axis]));
    const [x1, y1] = poolIndex === null ? [0, 1].map(estimateCoordinate) : this.#getPointPosition(poolIndex);
    const lines = positions.map(([x2, y2]) => createSvg("line", { class: "neighbor", x1, y1, x2, y2 }));
    const rings = positions.map(([cx, cy]) => createSvg("circle", { class: "neighbor", cx, cy, r: 4 }));
    return [...lines, ...rings, createSvg("circle", { class: "subject", cx: x1, cy: y1, r: 7 })];
  }

  #createZoomButtons() {
    const createViewportButton = (text, ariaLabel, changeViewport) => {
      const handleClick = () => {
        if (this.viewport) changeViewport(this.viewport);
        this.#draw();
      };
      return createButton(text, handleClick, { ariaLabel, title: ariaLabel });
    };
    return [
      createViewportButton("+", "Zoom in", (viewport) => viewport.zoomAt(BUTTON_ZOOM_FACTOR)),
      createViewportButton("−", "Zoom out", (viewport) => viewport.zoomAt(1 / BUTTON_ZOOM_FACTOR)),
      createViewportButton("Fit", "Fit all points", (viewport) => viewport.reset()),
    ];
  }

  #togglePanning() {
    this.#panButton.ariaPressed = String(this.#area.classList.toggle("panning"));
  }

  #zoomWithWheel(event) {
    if (!this.viewport) return;
    event.preventDefault();
    this.viewport.zoomAt(Math.exp(-WHEEL_ZOOM_RATE * event.deltaY), getPointerPosition(this.#area, event));
    this.#requestDraw();
  }

  #startDrag(startPosition, event) {
    this.#hidePreview();
    const { viewport } = this;
    if (!viewport) return { move: () => {} };
    const click = (position) => this.#openPoint(position);
    if (event.shiftKey || this.#area.classList.contains("panning")) {
      const grabbedPoint = viewport.toData(startPosition);
      const move = (position) => {
        viewport.movePoint(grabbedPoint, position);
        this.#requestDraw();
      };
      return { move, click };
    }
    const positions = [startPosition];
    const setDraft = (draft) => {
      this.#draftLasso = draft;
      this.#drawOverlay();
    };
    const move = ([x, y]) => {
      const [lastX, lastY] = positions.at(-1);
      if (Math.hypot(x - lastX, y - lastY) >= MIN_VERTEX_SPACING_PIXELS) positions.push([x, y]);
      setDraft(positions);
    };
    const finish = () => {
      if (positions.length >= 3 && viewport === this.viewport) this.#selectPolygon(positions);
      setDraft(null);
    };
    return { move, finish, click, cancel: () => setDraft(null) };
  }

  #selectPolygon(positions) {
    const resolutions = this.viewport.scales.map((scale) => 1 / Math.abs(scale));
    const vertices = simplifyPolygon(positions).map((position) => {
      return this.viewport.toData(position).map((value, axis) => roundToResolution(value, resolutions[axis]));
    });
    this.#explorer.setSelection(setLasso(this.#explorer.state.select, this.#plot.definition, vertices));
  }

  #openPoint(position) {
    const poolIndex = this.#canvas.findPoint(position);
    if (poolIndex < 0) return;
    const explorer = this.#explorer;
    explorer.runAction(async () => {
      explorer.openImage(await explorer.client.fetchJson("tile", { pool_index: poolIndex }));
    });
  }

  #schedulePreview(event) {
    this.#hidePreview();
    if (event.buttons || !this.viewport) return;
    const timer = setTimeout(async () => {
      const poolIndex = this.#canvas.findPoint(getPointerPosition(this.#area, event));
      if (poolIndex < 0) return;
      // A preview is optional, so a failed request is not reported.
      const tile = await this.#explorer.client.fetchJson("tile", { pool_index: poolIndex }).catch(() => null);
      if (tile && timer === this.#hoverTimer) this.#showPreview(tile, event);
    }, HOVER_DELAY_MS);
    this.#hoverTimer = timer;
  }

  #showPreview(tile, { clientX, clientY }) {
    const thumbnail = createElement("img", { src: tile.url, alt: "" });
    thumbnail.onload = () => updatePixelation(thumbnail);
    this.#tooltip.replaceChildren(thumbnail, `${tile.set}: ${tile.title}`);
    this.#tooltip.style.left = `${Math.min(clientX + TOOLTIP_OFFSET_PIXELS, innerWidth - TOOLTIP_SIZE_PIXELS)}px`;
    this.#tooltip.style.top = `${Math.min(clientY + TOOLTIP_OFFSET_PIXELS, innerHeight - TOOLTIP_SIZE_PIXELS)}px`;
    this.#tooltip.hidden = false;
  }

  #hidePreview() {
    clearTimeout(this.#hoverTimer);
    this.#hoverTimer = undefined;
    this.#tooltip.hidden = true;
  }
}
