// The Explorer: linked views of one selection. It owns the state, loads what the state needs, and renders each view.

import { createElement, getOrMountView, getScrollContainer } from "../shared/dom.js";
import { verdictStore } from "../shared/verdicts/store.js";
import { BarsView } from "./bars.js";
import { ExplorerClient } from "./client.js";
import { Names } from "./columns.js";
import { ConfusionView } from "./confusion.js";
import { CurvesView } from "./curves.js";
import { createButton } from "./elements.js";
import { GalleryView } from "./gallery.js";
import { HistogramView } from "./histogram.js";
import { ImagePanel } from "./image_panel.js";
import { PlotsView } from "./plots.js";
import { removeModelConditions, setScores } from "./selection.js";
import { DEFAULT_STATE, readState, writeState } from "./state.js";
import { StripView } from "./strip.js";
import { VerdictsView } from "./verdicts.js";

const NO_SLICE_MESSAGE = "No class or metadata value has significantly more errors than the rest.";

/** Return `state` without the parts that lost their meaning when the page's source changed from `previous`. */
function adaptState(state, previous, { source, detectorTitles }) {
  const { select, colour, set, image } = DEFAULT_STATE;
  if (source.pool !== previous.pool) return { ...state, select, colour, set, image };
  if (source.model !== previous.model || source.seed !== previous.seed) {
    return {
      ...state,
      select: removeModelConditions(state.select),
      colour: ["prediction", "@nearest-class"].includes(state.colour) ? colour : state.colour,
      second: Object.hasOwn(detectorTitles, state.second) ? state.second : "",
      beside: state.beside === `model:${source.model}` ? `model:${previous.model}` : state.beside,
    };
  }
  return source.detector === previous.detector ? state : { ...state, select: setScores(state.select, null) };
}

class ExplorerView {
  client = new ExplorerClient();
  /** The page's data, from `pages/explorer.py`. */
  data = null;
  state = DEFAULT_STATE;
  names = null;
  // Whether the URL is newer than `state`, as after Back. Otherwise Streamlit may have written older parameters to it.
  #isUrlAuthoritative = true;
  #urlError = "";
  #refreshCount = 0;
  #listeners = new AbortController();
  #errorText = createElement("span");
  #error = createElement("div", { className: "notice error", role: "alert", hidden: true }, this.#errorText);
  #strip = new StripView(this);
  #plots = new PlotsView(this);
  #histogram = new HistogramView(this);
  #confusion = new ConfusionView(this);
  #curves = new CurvesView();
  #bars = new BarsView(this);
  #gallery = new GalleryView(this);
  #imagePanel = new ImagePanel(this);
  #verdicts;

  constructor(data) {
    this.#verdicts = new VerdictsView(this, data);
    this.#error.append(createButton("Reset the Explorer", () => this.setState(DEFAULT_STATE)));
    const scoreViews = [this.#histogram, this.#confusion, this.#curves].map(({ element }) => element);
    const scores = createElement("div", { className: "scores" }, ...scoreViews);
    const views = createElement("div", { className: "views" }, this.#imagePanel.element, this.#plots.element);
    views.append(this.#gallery.element, scores, this.#bars.element);
    this.element = createElement("div", { className: "explorer" }, this.#strip.element, this.#error);
    this.element.append(this.#verdicts.element, views);

    const options = { signal: this.#listeners.signal, capture: true };
    addEventListener("popstate", () => this.#handleHistoryNavigation(), options);
    addEventListener("resize", () => this.#fillViewport(), options);
    for (const eventType of ["pointerdown", "keydown"]) {
      addEventListener(eventType, () => (this.#isUrlAuthoritative = false), options);
    }
  }

  /** Apply the `data` of a Streamlit run. */
  update(data) {
    if (this.#isUrlAuthoritative || !this.data) {
      this.#readUrl();
    } else if (!this.#urlError) {
      this.state = adaptState(this.state, this.data.source, data);
      writeState(this.state, "replaceState");
    }
    if (JSON.stringify(data.source) !== JSON.stringify(this.data?.source)) {
      this.#gallery.startIndex = 0;
      this.#plots.renderImage(null);
    }
    this.data = data;
    verdictStore.setStudyId(data.studyId);
    const [idColor, targetColor] = data.setColors;
    this.element.style.setProperty("--id-color", idColor);
    this.element.style.setProperty("--target-color", targetColor);
    this.#fillViewport();
    this.#verdicts.suspend();
    this.refresh();
  }

  dispose() {
    // Streamlit also runs the cleanup of a superseded render, while the component is still mounted.
    if (!this.element.isConnected) this.#listeners.abort();
  }

  /** Merge `changes` into the state, as one entry of the browser's history. */
  setState(changes) {
    if ("select" in changes || "order" in changes) this.#gallery.startIndex = 0;
    this.state = { ...this.state, ...changes };
    this.#urlError = "";
    writeState(this.state, "pushState");
    this.#verdicts.suspend();
    this.refresh();
  }

  setSelection(select) {
    this.setState({ select });
  }

  openImage({ set, row }) {
    this.setState({ set, image: row });
  }

  closeImage() {
    this.setState({ set: DEFAULT_STATE.set, image: DEFAULT_STATE.image });
  }

  /** Run the asynchronous `action` of a gesture, and display its error. No verdict applies while it runs. */
  async runAction(action) {
    const refreshCount = this.#refreshCount;
    delete this.element.dataset.ready;
    this.#verdicts.suspend();
    try {
      await action();
      if (refreshCount === this.#refreshCount) this.refresh();
    } catch (error) {
      this.#showError(error.message);
      this.element.dataset.ready = "";
    }
  }

  /** Load and render the current state. Each view renders as soon as it can, unless a later call has superseded it. */
  async refresh() {
    const refreshCount = ++this.#refreshCount;
    const isCurrent = () => refreshCount === this.#refreshCount;
    this.names = new Names(this.data, this.state);
    this.client.settings = { ...this.data.source, second: this.names.secondLabel, passing: this.state.passing };
    delete this.element.dataset.ready;
    this.#imagePanel.element.hidden = !this.#hasOpenImage;
    this.#strip.renderConditions();
    this.#renderSlices(isCurrent);

    const lastVerdictRequest = verdictStore.lastRequest;
    const summaryPromise = this.#renderSummary(isCurrent);
    const imagePromise = this.#renderImage(isCurrent);
    const pointsPromise = Promise.all([this.#plots.load(), summaryPromise]).then(([colors, summary]) => {
      if (isCurrent()) this.#plots.renderPoints(colors, summary);
    });
    const verdictsPromise = Promise.all([summaryPromise, imagePromise]).then(([summary, image]) => {
      if (isCurrent() && !this.#urlError) this.#verdicts.render(summary, image, lastVerdictRequest);
    });
    const results = await Promise.allSettled([summaryPromise, imagePromise, pointsPromise, verdictsPromise]);
    if (!isCurrent()) return;
    const failure = results.find(({ status }) => status === "rejected");
    this.#showError(this.#urlError || failure?.reason.message);
    this.element.classList.toggle("outdated", results[0].status === "rejected");
    this.element.dataset.ready = "";
  }

  get #hasOpenImage() {
    return this.state.image !== DEFAULT_STATE.image;
  }

  async #renderSummary(isCurrent) {
    const [totals, summary] = await Promise.all([
      this.client.fetchCachedJson("summary", { selection: {} }),
      this.client.fetchJson("summary", { selection: this.state.select, ...this.#gallery.buildRequest() }),
    ]);
    if (isCurrent()) {
      this.#strip.renderStatistics(totals, summary);
      this.#plots.renderControls(summary);
      this.#gallery.render(summary);
      for (const view of [this.#confusion, this.#curves, this.#histogram, this.#bars]) view.render(totals, summary);
    }
    return summary;
  }

  async #renderImage(isCurrent) {
    const request = { set: this.state.set || this.data.source.pool, image: this.state.image, k: this.state.k };
    let image = null;
    try {
      if (this.#hasOpenImage) image = await this.client.fetchCachedJson("image", request);
      return image;
    } finally {
      if (isCurrent()) {
        this.#imagePanel.render(image);
        this.#plots.renderImage(image);
      }
    }
  }

  async #renderSlices(isCurrent) {
    let response = { slices: [], message: "" };
    if (this.data.hasOodLabels) {
      const describeFailure = (error) => ({ slices: [], message: error.message });
      response = await this.client.fetchCachedJson("slices").catch(describeFailure);
    }
    if (isCurrent()) this.#bars.renderSlices(response.slices, response.message ?? NO_SLICE_MESSAGE);
  }

  #showError(message) {
    this.#error.hidden = !message;
    this.#errorText.textContent = message ?? "";
  }

  #readUrl() {
    const { state, error } = readState();
    this.state = state;
    this.#urlError = error;
  }

  /** Wait for Streamlit's rerun, since the history entry may also have another pool, model or detector. */
  #handleHistoryNavigation() {
    this.#isUrlAuthoritative = true;
    this.#refreshCount++;
    this.#gallery.startIndex = 0;
    this.#readUrl();
    this.#verdicts.suspend();
    delete this.element.dataset.ready;
  }

  #fillViewport() {
    const top = this.element.getBoundingClientRect().top + getScrollContainer().scrollTop;
    this.element.style.setProperty("--top", `${Math.round(top)}px`);
  }
}

/** Mount the Explorer if necessary, apply `component.data`, and return the cleanup function for Streamlit. */
export default function renderExplorer({ parentElement, data }) {
  const view = getOrMountView(parentElement, ".explorer", () => new ExplorerView(data));
  view.update(data);
  return () => view.dispose();
}
