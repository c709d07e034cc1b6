// Browser-side settings for a Plotly figure: theme and mode bar.

import { buildSaveButton } from "./image_export.js";

const TOOLS = ["zoom2d", "resetScale2d"];

const isTouchDevice = matchMedia("(pointer: coarse)").matches;

/** Adapt the server's `layout`, in place, to the theme and device. */
export function adaptLayout(layout, plot) {
  const { color, fontFamily } = getComputedStyle(plot);
  layout.font = { color, family: fontFamily, size: 13 };
  layout.modebar = { bgcolor: "#0000", color: "#888", activecolor: color, orientation: isTouchDevice ? "v" : "h" };
  // Touch gestures scroll the page until the user selects a tool.
  if (isTouchDevice) layout.dragmode = false;
}

/** Build Plotly's `config` argument for the `chart` view. */
export function buildPlotlyConfig(chart) {
  const saveButtons = [buildSaveButton(chart, "png"), buildSaveButton(chart, "svg")];
  return {
    displaylogo: false,
    showSendToCloud: false,
    displayModeBar: "hover",
    scrollZoom: false,
    modeBarButtons: [TOOLS, saveButtons],
  };
}
