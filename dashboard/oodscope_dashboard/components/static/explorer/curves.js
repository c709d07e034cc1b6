// The ROC and precision-recall curves of the selection, over those of all images.

import { createElement } from "../shared/dom.js";
import { createSvg } from "./elements.js";

const MARGINS_PIXELS = { left: 17, right: 6, top: 5, bottom: 17 };
// The server's points are [false positive rate, true positive rate, precision].
const CURVES = [
  { name: "ROC", metric: "auroc", xTitle: "FPR", yTitle: "TPR", xIndex: 0, yIndex: 1 },
  { name: "PR", metric: "aupr", xTitle: "Recall", yTitle: "Precision", xIndex: 1, yIndex: 2 },
];

function createAxes({ xTitle, yTitle }, { left, right, top, bottom }) {
  const labelY = bottom + 13;
  const labelX = left - 5;
  const yTitleTransform = `translate(${labelX},${(top + bottom) / 2}) rotate(-90)`;
  return [
    createSvg("rect", { class: "frame", x: left, y: top, width: right - left, height: bottom - top }),
    createSvg("text", { x: labelX, y: labelY, "text-anchor": "end" }, "0"),
    createSvg("text", { x: right, y: labelY, "text-anchor": "end" }, "1"),
    createSvg("text", { x: labelX, y: top + 8, "text-anchor": "end" }, "1"),
    createSvg("text", { x: (left + right) / 2, y: labelY, "text-anchor": "middle" }, xTitle),
    createSvg("text", { transform: yTitleTransform, "text-anchor": "middle" }, yTitle),
  ];
}

function drawCurve(svg, curve, totalDetection, detection) {
  const { left, top } = MARGINS_PIXELS;
  const right = Math.max(left, svg.clientWidth - MARGINS_PIXELS.right);
  const bottom = Math.max(top, svg.clientHeight - MARGINS_PIXELS.bottom);

  function toPixels(point) {
    return [left + (right - left) * point[curve.xIndex], bottom - (bottom - top) * point[curve.yIndex]];
  }

  function createLine({ points }, className) {
    const [, , firstPrecision] = points[0];
    const positions = [[0, 0, firstPrecision], ...points].map(toPixels);
    return createSvg("polyline", { class: className, points: positions.join(" ") });
  }

  const shapes = [...createAxes(curve, { left, right, top, bottom }), createLine(totalDetection, "total-curve")];
  if (detection) shapes.push(createLine(detection, "selected-curve"));
  if (detection && detection.operatingPoint[curve.yIndex] !== null) {
    const [cx, cy] = toPixels(detection.operatingPoint);
    shapes.push(createSvg("circle", { class: "threshold", cx, cy, r: 4 }, createSvg("title", {}, "The threshold")));
  }
  svg.replaceChildren(...shapes);
}

export class CurvesView {
  element = createElement("section", { className: "curves" });
  #totalDetection = null;
  #detection = null;
  #charts = CURVES.map((curve) => {
    const svg = createSvg("svg", { role: "img", "aria-label": `${curve.name} curve` });
    return { curve, svg, caption: createElement("h4") };
  });

  constructor() {
    for (const { svg, caption } of this.#charts) {
      const area = createElement("div", { className: "chart-area" }, svg);
      this.element.append(createElement("div", {}, caption, area));
    }
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  render(totals, summary) {
    this.#totalDetection = totals.detection;
    this.#detection = summary.detection;
    this.element.hidden = !totals.detection;
    this.#draw();
  }

  #draw() {
    if (!this.#totalDetection) return;
    for (const { curve, svg, caption } of this.#charts) {
      const area = this.#detection?.metrics[curve.metric];
      caption.textContent = area === undefined ? curve.name : `${curve.name}, area ${area.toFixed(3)}`;
      drawCurve(svg, curve, this.#totalDetection, this.#detection);
    }
  }
}
