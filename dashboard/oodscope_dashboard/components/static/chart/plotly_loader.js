// Components cannot import Streamlit's bundled plotly.js, so the server provides the copy in the plotly package.

import { createElement } from "../shared/dom.js";
import { buildUrl } from "../shared/urls.js";

let plotlyPromise = null;

/** Load plotly.js on the first call, and resolve when the global `Plotly` is defined. */
export function loadPlotly() {
  plotlyPromise ??= new Promise((resolve, reject) => {
    const script = createElement("script", { src: buildUrl("/oodscope/plotly.js"), onload: resolve, onerror: reject });
    document.head.append(script);
  });
  return plotlyPromise;
}
