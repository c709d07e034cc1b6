// Mode bar buttons that save a chart as an image file.

const PNG_SCALE = 3;
const TITLE_PADDING_PIXELS = 24;
const TITLE_LINE_HEIGHT_PIXELS = 16;
const CHANGED_FILES_WARNING = "The study's files have changed since this was computed.";

/** Return the warnings on the page as one string, with Plotly's `<br>` between lines. */
function collectWarningText(pageWarning) {
  const changedFilesBanner = document.querySelector(".st-key-changed-files");
  const warnings = pageWarning ? [pageWarning] : [];
  if (changedFilesBanner?.innerText.trim()) warnings.push(CHANGED_FILES_WARNING);
  return warnings.join("<br>");
}

function saveImage(plot, format, { name, warning }) {
  // Saved figures use dark text on white, regardless of the page's theme.
  const font = { ...plot.layout.font, color: "#222" };
  const layout = { ...plot.layout, font, paper_bgcolor: "white" };
  let height = plot.clientHeight;

  const warningText = collectWarningText(warning);
  if (warningText) {
    const lineCount = warningText.split("<br>").length;
    const titleHeight = TITLE_PADDING_PIXELS + TITLE_LINE_HEIGHT_PIXELS * lineCount;
    layout.title = { text: warningText, font: { size: 12 }, x: 0, y: 1, yanchor: "top", pad: { t: 16, l: 4 } };
    layout.margin = { ...layout.margin, t: layout.margin.t + titleHeight };
    height += titleHeight;
  }

  const scale = format === "png" ? PNG_SCALE : 1;
  const options = { format, filename: name, width: plot.clientWidth, height, scale };
  Plotly.downloadImage({ data: plot.data, layout }, options);
}

/** Build the mode bar button that saves the `chart` view in `format`: "png" or "svg". */
export function buildSaveButton(chart, format) {
  return {
    name: `Save as ${format.toUpperCase()}`,
    icon: format === "png" ? Plotly.Icons.camera : Plotly.Icons.disk,
    click: () => saveImage(chart.element, format, chart.component.data),
  };
}
