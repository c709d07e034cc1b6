// The score histogram, with a threshold to drag and a range to brush.

import { createElement } from "../shared/dom.js";
import { formatScore, roundToResolution, sumNumbers } from "./columns.js";
import { bindDrag, createNumberInput, createSvg, setInputValue } from "./elements.js";
import { setScores } from "./selection.js";

const SIDE_MARGIN_PIXELS = 8;
const TOP_MARGIN_PIXELS = 18;
const BOTTOM_MARGIN_PIXELS = 16;
const HANDLE_RADIUS_PIXELS = 8;
const MIN_BAR_HEIGHT_PIXELS = 2;

function clamp(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}

export class HistogramView {
  #explorer;
  #totals = null;
  #summary = null;
  #svg = createSvg("svg", { role: "img", "aria-label": "Score histogram" });
  #caption = createElement("h4");
  #passingInput;

  constructor(explorer) {
    this.#explorer = explorer;
    const inputProperties = { ariaLabel: "ID images that pass (%)", min: 0, max: 100, step: "any" };
    this.#passingInput = createNumberInput(inputProperties, (passing) => explorer.setState({ passing }));
    const rate = createElement("label", {}, "The threshold passes ", this.#passingInput, "% of ID images.");
    const area = createElement("div", { className: "chart-area" }, this.#svg);
    this.element = createElement("section", { className: "histogram" }, this.#caption, area, rate);
    this.element.view = this;
    bindDrag(this.#svg, (position) => this.#startDrag(position));
    new ResizeObserver(() => this.#draw()).observe(area);
  }

  render(totals, summary) {
    const { names, state } = this.#explorer;
    this.#totals = totals;
    this.#summary = summary;
    this.#caption.textContent = `Score of ${names.detector}. Drag to select.`;
    setInputValue(this.#passingInput, state.passing);
    this.#draw();
  }

  /** Convert `score` to an x position in pixels. The bins have equal widths, even if their edges are logarithmic. */
  toPixels(score) {
    const { edges } = this.#summary.histogram;
    const lowerEdgeIndex = edges.findLastIndex((edge) => edge <= score);
    const binIndex = clamp(lowerEdgeIndex, 0, edges.length - 2);
    const fraction = (score - edges[binIndex]) / (edges[binIndex + 1] - edges[binIndex]);
    return SIDE_MARGIN_PIXELS + this.#binWidth * (binIndex + clamp(fraction || 0, 0, 1));
  }

  get #binCount() {
    return this.#summary.histogram.edges.length - 1;
  }

  get #binWidth() {
    return (this.#svg.clientWidth - 2 * SIDE_MARGIN_PIXELS) / this.#binCount;
  }

  #toScore(x) {
    const { edges } = this.#summary.histogram;
    const binPosition = clamp((x - SIDE_MARGIN_PIXELS) / this.#binWidth, 0, this.#binCount);
    const binIndex = Math.min(Math.floor(binPosition), this.#binCount - 1);
    const binSize = edges[binIndex + 1] - edges[binIndex];
    const score = edges[binIndex] + binSize * (binPosition - binIndex);
    return binSize > 0 ? roundToResolution(score, binSize / this.#binWidth) : score;
  }

  /** Convert two x positions to score bounds. An outer bin also counts the scores beyond it, so its bound is open. */
  #toScoreBounds(firstX, secondX) {
    const left = Math.min(firstX, secondX);
    const right = Math.max(firstX, secondX);
    const outerWidth = SIDE_MARGIN_PIXELS + this.#binWidth;
    const minScore = left < outerWidth ? null : this.#toScore(left);
    const maxScore = right > this.#svg.clientWidth - outerWidth ? null : this.#toScore(right);
    return [minScore, maxScore];
  }

  /** Draw the chart. During a drag, `draft` overrides the `threshold` or the `scores`. */
  #draw(draft = {}) {
    if (!this.#summary) return;
    const { threshold = this.#summary.threshold, scores = this.#explorer.state.select.scores } = draft;
    const bottom = this.#svg.clientHeight - BOTTOM_MARGIN_PIXELS;
    const brush = scores ? [this.#createBrush(scores, bottom)] : [];
    const thresholdShapes = this.#createThreshold(threshold, bottom);
    this.#svg.replaceChildren(...brush, ...this.#createBars(bottom), ...this.#createTicks(), ...thresholdShapes);
  }

  /** Return outlines of all images and filled bars of the selected ones, both as fractions of their set. */
  #createBars(bottom) {
    const totalCounts = this.#totals.histogram.counts;
    const setSizes = totalCounts.map(sumNumbers);
    const maxFraction = Math.max(...totalCounts.map((counts, setIndex) => Math.max(...counts) / setSizes[setIndex]));
    const binWidth = this.#binWidth;
    const createSteps = (counts, setIndex, className) => {
      const pixelsPerImage = (bottom - TOP_MARGIN_PIXELS) / (maxFraction * setSizes[setIndex]);
      const steps = counts.map((count) => {
        const height = count > 0 ? Math.max(count * pixelsPerImage, MIN_BAR_HEIGHT_PIXELS) : 0;
        return `V${bottom - height}h${binWidth}`;
      });
      const d = `M${SIDE_MARGIN_PIXELS},${bottom}${steps.join("")}V${bottom}`;
      return createSvg("path", { class: className, d, color: this.#explorer.data.setColors[setIndex] });
    };
    return [
      ...totalCounts.map((counts, setIndex) => createSteps(counts, setIndex, "total")),
      ...this.#summary.histogram.counts.map((counts, setIndex) => createSteps(counts, setIndex, "selected")),
    ];
  }

  #createTicks() {
    const { edges } = this.#summary.histogram;
    const scoresByAnchor = { start: edges[0], middle: edges[this.#binCount >> 1], end: edges.at(-1) };
    return Object.entries(scoresByAnchor).map(([anchor, score]) => {
      const attributes = { x: this.toPixels(score), y: this.#svg.clientHeight - 3, "text-anchor": anchor };
      return createSvg("text", attributes, formatScore(score));
    });
  }

  #createBrush([minScore, maxScore], bottom) {
    const x = this.toPixels(minScore ?? -Infinity);
    const width = Math.max(1, this.toPixels(maxScore ?? Infinity) - x);
    return createSvg("rect", { class: "brush", x, width, y: 0, height: Math.max(0, bottom) });
  }

  #createThreshold(threshold, bottom) {
    const x = this.toPixels(threshold);
    const isOnLeft = x < this.#svg.clientWidth / 2;
    const labelX = x + (isOnLeft ? 1 : -1) * (HANDLE_RADIUS_PIXELS + 2);
    const labelAttributes = { x: labelX, y: 12, "text-anchor": isOnLeft ? "start" : "end" };
    const handleArea = { x: x - HANDLE_RADIUS_PIXELS, width: 2 * HANDLE_RADIUS_PIXELS, height: Math.max(0, bottom) };
    return [
      createSvg("line", { class: "threshold", x1: x, x2: x, y1: HANDLE_RADIUS_PIXELS, y2: bottom }),
      createSvg("circle", { class: "threshold", cx: x, cy: HANDLE_RADIUS_PIXELS, r: 5 }),
      createSvg("text", labelAttributes, `threshold ${formatScore(threshold)}`),
      createSvg("rect", { class: "threshold-handle", ...handleArea }),
    ];
  }

  #startDrag([startX]) {
    if (!this.#summary) return { move: () => {} };
    const explorer = this.#explorer;
    const cancel = () => this.#draw();
    if (Math.abs(startX - this.toPixels(this.#summary.threshold)) <= HANDLE_RADIUS_PIXELS) {
      const move = ([x]) => this.#draw({ threshold: this.#toScore(x) });
      const finish = ([x]) => {
        explorer.runAction(async () => {
          const { passing } = await explorer.client.fetchJson("threshold", { score: this.#toScore(x) });
          explorer.setState({ passing });
        });
      };
      return { move, finish, cancel };
    }
    return {
      move: ([x]) => this.#draw({ scores: this.#toScoreBounds(startX, x) }),
      finish: ([x]) => explorer.setSelection(setScores(explorer.state.select, this.#toScoreBounds(startX, x))),
      click: () => explorer.setSelection(setScores(explorer.state.select, null)),
      cancel,
    };
  }
}
