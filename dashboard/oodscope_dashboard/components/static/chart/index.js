// A Plotly chart that follows the page's theme.

import { createElement, getOrMountView } from "../shared/dom.js";
import { adaptLayout, buildPlotlyConfig } from "./layout.js";
import { loadPlotly } from "./plotly_loader.js";

class ChartView {
  element = createElement("div", { className: "chart" });
  /** The argument of Streamlit's most recent render call. */
  component = null;

  #renderKey = null; // the inputs of the last render
  #plotlyConfig = null;
  #resizeObserver = null; // null until the first render has finished

  async update(component) {
    const plot = this.element;
    this.component = component;
    plot.dataset.name = component.data.name;
    await loadPlotly();
    const isSuperseded = this.component !== component;
    if (isSuperseded || !plot.isConnected) return;

    const themeColor = getComputedStyle(plot).color;
    const renderKey = `${themeColor}|${component.data.figure}`;
    if (renderKey === this.#renderKey) return;
    this.#renderKey = renderKey;

    const { data: traces, layout } = JSON.parse(component.data.figure);
    adaptLayout(layout, plot);
    // Plotly rebuilds the whole plot when it receives a different config.
    this.#plotlyConfig ??= buildPlotlyConfig(this);
    await Plotly.react(plot, traces, layout, this.#plotlyConfig);
    if (!this.#resizeObserver) this.#observeSize();
  }

  dispose() {
    // Streamlit also runs the cleanup of a superseded render, while the chart is still mounted.
    if (this.element.isConnected) return;
    this.#resizeObserver?.disconnect();
    window.Plotly?.purge(this.element);
  }

  #observeSize() {
    const plot = this.element;
    this.#resizeObserver = new ResizeObserver(() => {
      const width = plot.clientWidth;
      if (width > 0 && width !== plot._fullLayout?.width) Plotly.Plots.resize(plot);
    });
    this.#resizeObserver.observe(plot);
    plot.dataset.ready = "";
  }
}

/** Render the figure in `component.data`, and return the cleanup function that Streamlit calls on unmount. */
export default function renderChart(component) {
  const chart = getOrMountView(component.parentElement, ".chart", () => new ChartView());
  chart.update(component);
  return () => chart.dispose();
}
