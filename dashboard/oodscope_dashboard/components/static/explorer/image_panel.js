// The side panel of one image: whether it is unusual, its percentiles, its neighbours, its heatmap and explanations.

import renderChart from "../chart/index.js";
import { createElement, updatePixelation } from "../shared/dom.js";
import { createGallery } from "../shared/tiles.js";
import { createButton, createNumberInput, createTile, setInputValue } from "./elements.js";
import { MAX_NEIGHBOR_COUNT } from "./state.js";

const MAX_MAGNIFICATION = 4;
const MIN_PREVIEW_SIDE_PIXELS = 96;
const NEIGHBOR_TILE_WIDTH_PIXELS = 64;

/** Name the image by its set, its directory and its file. */
function formatImageTitle({ set, name }) {
  return `${set}: ${name.split("/").slice(-2).join("/")}`;
}

function createPercentileBar(title, percentile) {
  const value = createElement("span", { className: "value" }, title);
  const bar = createElement("div", { className: "bar" }, value, createElement("span", {}, percentile.toFixed(1)));
  bar.style.setProperty("--selected-end", `${percentile}%`);
  return bar;
}

function createPropertyList(properties) {
  const items = properties.flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]);
  return createElement("dl", {}, ...items);
}

export class ImagePanel {
  #explorer;
  #image = null;
  #heatmapModel = null; // the model whose heatmaps the user has enabled, since each needs a calibration
  #chartCleanups = [];
  #title = createElement("h4");
  #sentence = createElement("p", { className: "assessment" });
  #preview = createElement("img", { className: "preview" });
  #previewLink = createElement("a", { target: "_blank", title: "Open at full size" }, this.#preview);
  #properties = createElement("div", { className: "properties" });
  #heatmapCheckbox = createElement("input", { type: "checkbox", onchange: () => this.#toggleHeatmap() });
  #heatmapLabel = createElement("label", {}, this.#heatmapCheckbox, " Heatmap");
  #heatmapText = createElement("p");
  #percentiles = createElement("div", { className: "percentiles" });
  #otherPercentiles = createElement("div", { className: "percentiles" });
  #neighbors = createElement("div", { className: "neighbors" });
  #explanation = createElement("div");
  #explanationDetails = createElement("details", { ontoggle: () => this.#loadExplanation() });
  #rowInput;
  #neighborCountInput;

  constructor(explorer) {
    this.#explorer = explorer;
    this.#rowInput = createNumberInput({ ariaLabel: "Image number", min: 0 }, (image) => explorer.setState({ image }));
    const countProperties = { ariaLabel: "Number of neighbours", min: 1, max: MAX_NEIGHBOR_COUNT };
    this.#neighborCountInput = createNumberInput(countProperties, (k) => explorer.setState({ k }));
    this.#preview.onload = () => this.#limitMagnification();
    this.#explanationDetails.append(createElement("summary", {}, "Why this score?"), this.#explanation);
    const closeButton = createButton("✕", () => explorer.closeImage(), { ariaLabel: "Close the image" });
    this.element = createElement("aside", { className: "image-panel", hidden: true });
    this.element.append(
      createElement("header", {}, this.#title, createElement("label", {}, "No. ", this.#rowInput), closeButton),
      this.#sentence,
      createElement("div", { className: "subject" }, this.#previewLink, this.#properties),
      this.#heatmapText,
      createElement("h4", {}, "ID images that score lower (%)"),
      this.#percentiles,
      createElement("details", {}, createElement("summary", {}, "Other detectors"), this.#otherPercentiles),
      createElement("label", {}, "K = ", this.#neighborCountInput, " neighbours, with their cosine distance"),
      this.#neighbors,
      this.#explanationDetails,
    );
  }

  /** Display the server's description `image`, or nothing if it is null. */
  render(image) {
    const { data, state } = this.#explorer;
    setInputValue(this.#rowInput, state.image);
    setInputValue(this.#neighborCountInput, state.k);
    this.element.classList.toggle("empty", !image);
    if (image === this.#image) return;
    const isNewImage = image?.tile.url !== this.#image?.tile.url;
    this.#image = image;
    this.#title.textContent = image ? formatImageTitle(image.tile) : "";
    this.#title.title = image?.tile.name ?? "";
    if (!image) return;
    this.#sentence.textContent = this.#describeImage();
    this.#sentence.classList.toggle("unusual", image.isAboveThreshold);
    this.#previewLink.href = image.tile.url.replace("size=large", "size=full");
    this.#preview.alt = image.tile.name;
    this.#heatmapLabel.hidden = !image.hasHeatmap;
    this.#heatmapCheckbox.checked = image.hasHeatmap && this.#heatmapModel === data.source.model;
    this.#properties.replaceChildren(createPropertyList(image.properties), this.#heatmapLabel);
    this.#renderPercentiles();
    this.#neighbors.replaceChildren(
      ...this.#createTileSection("Nearest training images", "training-neighbors", image.trainingNeighbors),
      ...this.#createTileSection("Nearest pool images", "pool-neighbors", image.poolNeighbors),
    );
    this.#loadPreview();
    this.#loadExplanation();
    if (isNewImage) {
      this.element.scrollTop = 0;
      this.#sentence.scrollIntoView({ block: "nearest" });
    }
  }

  #describeImage() {
    const { detector, percentile, isAboveThreshold, tile } = this.#image;
    const finding = isAboveThreshold ? "This image is unusual" : "This image is not unusual";
    const comparison = `it scores higher than ${percentile.toFixed(1)}% of ID images`;
    const title = this.#explorer.names.formatDetector(detector);
    const sentence = `${finding} to ${title}: ${comparison}, ${isAboveThreshold ? "above" : "within"} the threshold.`;
    if (tile.set !== "train") return sentence;
    return `${sentence} The detectors were fitted on it, so it scores lower than an unseen image would.`;
  }

  #renderPercentiles() {
    const { names } = this.#explorer;
    const { detector, percentile, percentiles } = this.#image;
    const selectedBars = [createPercentileBar(names.formatDetector(detector), percentile)];
    const otherBars = [];
    for (const [label, otherPercentile] of Object.entries(percentiles)) {
      if (label === detector) continue;
      const bars = label === names.secondLabel ? selectedBars : otherBars;
      bars.push(createPercentileBar(names.formatDetector(label), otherPercentile));
    }
    this.#percentiles.replaceChildren(...selectedBars);
    this.#otherPercentiles.replaceChildren(...otherBars);
    this.#otherPercentiles.parentElement.hidden = otherBars.length === 0;
  }

  #createTileSection(title, name, tiles) {
    if (tiles.length === 0) return [];
    // The coloured border gives the set, and the narrow caption is needed for the distance.
    const tileLinks = tiles.map((tile) => createTile({ ...tile, role: "" }, () => this.#explorer.openImage(tile)));
    return [createElement("h4", {}, title), createGallery({ name, tileLinks, tileWidth: NEIGHBOR_TILE_WIDTH_PIXELS })];
  }

  #limitMagnification() {
    const preview = this.#preview;
    // A heatmap is drawn on an enlarged copy, so it keeps the size of the plain image.
    if (this.#heatmapCheckbox.checked && preview.src.startsWith("data:")) return;
    updatePixelation(preview);
    preview.style.width = `${Math.max(MAX_MAGNIFICATION * preview.naturalWidth, MIN_PREVIEW_SIDE_PIXELS)}px`;
  }

  #toggleHeatmap() {
    this.#heatmapModel = this.#heatmapCheckbox.checked ? this.#explorer.data.source.model : null;
    this.#loadPreview();
  }

  #fetchAboutImage(route) {
    const { set, row } = this.#image.tile;
    return this.#explorer.client.fetchJson(route, { set, image: row, k: this.#explorer.state.k });
  }

  async #loadPreview() {
    const image = this.#image;
    const showsHeatmap = this.#heatmapCheckbox.checked;
    this.#preview.src = image.tile.url;
    this.#heatmapText.textContent = showsHeatmap ? "Computing the heatmap. The first one takes about a minute." : "";
    if (!showsHeatmap) return;
    const heatmap = await this.#fetchAboutImage("heatmap").catch((error) => ({ description: error.message }));
    if (image !== this.#image || !this.#heatmapCheckbox.checked) return;
    this.#preview.src = heatmap.url ?? image.tile.url;
    this.#heatmapText.textContent = heatmap.description;
  }

  async #loadExplanation() {
    const image = this.#image;
    this.#clearExplanation("Loading…");
    if (!image || !this.#explanationDetails.open) return;
    const describeFailure = (error) => ({ sections: [{ text: error.message, figures: {} }] });
    const { sections } = await this.#fetchAboutImage("explanation").catch(describeFailure);
    if (image !== this.#image) return;
    this.#clearExplanation("");
    for (const { text, detector, figures, tiles = [] } of sections) {
      const prefix = detector ? `${this.#explorer.names.formatDetector(detector)}: ` : "";
      this.#explanation.append(createElement("p", {}, prefix + text));
      for (const [name, figure] of Object.entries(figures)) {
        const parentElement = this.#explanation.appendChild(createElement("div"));
        const data = { name, figure, warning: this.#explorer.data.chartWarning };
        this.#chartCleanups.push(renderChart({ parentElement, data }));
      }
      this.#explanation.append(...this.#createTileSection("Its group", "group", tiles));
    }
  }

  #clearExplanation(text) {
    this.#explanation.replaceChildren(text);
    for (const cleanUpChart of this.#chartCleanups.splice(0)) cleanUpChart();
  }
}
