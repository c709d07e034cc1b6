// The UMAP projection, an optional second scatter plot, and their shared controls and legend.

import { createElement } from "../shared/dom.js";
import { decodeBase64 } from "./client.js";
import { createSelect, isAdditiveClick, replaceChildrenKeepingFocus, setOptions } from "./elements.js";
import { ScatterView } from "./scatter.js";
import { getLabels, toggleLabel } from "./selection.js";

const MODEL_PREFIX = "model:";
const PERCENTILES = "percentiles";

export class PlotsView {
  #explorer;
  #scatters;
  #colorSelect;
  #secondPlotSelect;
  #secondDetectorSelect;
  #legend = createElement("div", { className: "legend" });

  constructor(explorer) {
    this.#explorer = explorer;
    this.#scatters = [new ScatterView(explorer, "projection"), new ScatterView(explorer, "beside")];
    this.#colorSelect = createSelect("Colour by", (colour) => explorer.setState({ colour }));
    this.#secondPlotSelect = createSelect("Second plot", (beside) => explorer.setState({ beside }));
    this.#secondDetectorSelect = createSelect("Second detector", (second) => explorer.setState({ second }));
    const selects = [this.#colorSelect, this.#secondPlotSelect, this.#secondDetectorSelect];
    const labels = selects.map((select) => createElement("label", {}, select.ariaLabel, select));
    const controls = createElement("div", { className: "plot-controls" }, ...labels);
    const figures = createElement("div", { className: "figures" }, ...this.#scatters.map(({ element }) => element));
    this.element = createElement("section", { className: "plots" }, controls, figures, this.#legend);
  }

  /** Load the points and their colours, and return the colours. */
  async load() {
    const { client, data, state } = this.#explorer;
    const { model, seed } = data.source;
    const [projection, beside] = this.#scatters;
    const caption = data.otherModels.length > 0 ? `UMAP of ${model}` : "UMAP projection";
    const [colors] = await Promise.all([
      client.fetchCachedJson("colors", { column: state.colour }),
      projection.loadPlot({ model, seed }, `${caption}. Drag to select, click to open.`),
      beside.loadPlot(...this.#describeSecondPlot()),
    ]);
    colors.decodedCodes ??= decodeBase64(colors.codes);
    return { legend: colors.legend, codes: colors.decodedCodes };
  }

  renderControls(summary) {
    const { data, names, state } = this.#explorer;
    const colorOptions = summary.columns.map(({ name }) => [name, names.formatColumn(name)]);
    setOptions(this.#colorSelect, colorOptions, state.colour);
    const modelOptions = data.otherModels.map(({ model }) => [MODEL_PREFIX + model, `UMAP of ${model}`]);
    setOptions(this.#secondPlotSelect, [["", "None"], [PERCENTILES, "Two detectors"], ...modelOptions], state.beside);
    const detectorLabels = new Set([...Object.keys(data.detectorTitles), names.secondLabel]);
    const detectorOptions = Array.from(detectorLabels, (label) => [label, names.formatDetector(label)]);
    detectorOptions.sort(([, firstTitle], [, secondTitle]) => firstTitle.localeCompare(secondTitle));
    setOptions(this.#secondDetectorSelect, detectorOptions, names.secondLabel);
  }

  renderPoints(colors, summary) {
    replaceChildrenKeepingFocus(this.#legend, colors.legend.map(this.#createLegendEntry, this));
    const mask = decodeBase64(summary.mask);
    for (const scatter of this.#scatters) scatter.renderPoints(colors, mask);
  }

  renderImage(image) {
    for (const scatter of this.#scatters) scatter.renderImage(image);
  }

  /** Return the second plot's definition, which is null if there is none, and its caption. */
  #describeSecondPlot() {
    const { data, names, state } = this.#explorer;
    if (state.beside === PERCENTILES) {
      const plot = { first: data.source.detector, second: names.secondLabel };
      return [plot, `Percentiles: ${names.detector} (x), ${names.secondDetector} (y)`];
    }
    if (!state.beside) return [null, ""];
    const plot = data.otherModels.find(({ model }) => state.beside === MODEL_PREFIX + model);
    if (!plot) throw new Error(`The URL parameter "beside" has the invalid value "${state.beside}".`);
    return [plot, `UMAP of ${plot.model}`];
  }

  #createLegendEntry({ label, color }) {
    const explorer = this.#explorer;
    const columnName = explorer.state.colour;
    const swatch = createElement("i", { className: "swatch" });
    swatch.style.background = color;
    if (label === null) return createElement("span", {}, swatch, "other values");
    const text = explorer.names.formatValue(columnName, label);
    const isSelected = getLabels(explorer.state.select, columnName).includes(label);
    const entry = createElement("button", { ariaPressed: String(isSelected) }, swatch, text);
    entry.dataset.key = label;
    entry.onclick = (event) => {
      explorer.setSelection(toggleLabel(explorer.state.select, columnName, label, isAdditiveClick(event)));
    };
    return entry;
  }
}
