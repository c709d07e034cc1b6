// An invisible component, present on every page, that installs document-wide behaviour.

import { loadPlotly } from "../chart/plotly_loader.js";
import { createElement } from "../shared/dom.js";
import { monitorConnection } from "./connection_monitor.js";
import { manageHistoryEntries } from "./history_entries.js";
import { enableScrollRestoration, handleUrlChange } from "./scroll_restoration.js";

let isInstalled = false;

/** Collapse the sidebar when a page is selected, because it covers the page on a phone. */
function collapseSidebarOnNavigation() {
  addEventListener("click", ({ target }) => {
    if (!target.closest?.('[data-testid="stSidebarNavLink"]')) return;
    document.querySelector('[data-testid="stSidebarCollapseButton"] button')?.click();
  });
}

/** Give each select box a tooltip with its full value, because Streamlit truncates long values. */
function addSelectBoxTooltips() {
  addEventListener("pointerover", ({ target }) => {
    if (target.matches?.('input[role="combobox"]')) target.title = target.value;
  });
}

/** Install the document-wide listeners on the first call, and mark the component as ready. */
export default function renderFrame({ parentElement, data }) {
  // The browser is idle until the first results exist, and loading plotly.js takes seconds.
  if (data.isComputing) loadPlotly();
  if (!parentElement.querySelector("[data-ready]")) {
    const readyMarker = createElement("div");
    readyMarker.dataset.ready = "";
    parentElement.append(readyMarker);
  }
  if (isInstalled) return;
  isInstalled = true;
  manageHistoryEntries(handleUrlChange);
  enableScrollRestoration();
  collapseSidebarOnNavigation();
  addSelectBoxTooltips();
  monitorConnection();
}
