// Polls for changes to the study's files, because a review needs no rerun and would otherwise never check for them.

import { postJson } from "../shared/http.js";

const POLL_INTERVAL_MS = 3000;

/** Call `onChange` whenever the warning about changed files changes, until `element` is removed from the document. */
export function monitorFileChanges(element, getFlagSettings, onChange) {
  let lastWarning = "";
  async function poll() {
    if (!element.isConnected) return;
    if (!document.hidden) {
      // The connection banner and the grid loader report failed requests.
      const response = await postJson("changes", { flag_settings: getFlagSettings() }).catch(() => null);
      if (response && response.warning !== lastWarning) {
        lastWarning = response.warning;
        onChange();
      }
    }
    setTimeout(poll, POLL_INTERVAL_MS);
  }
  setTimeout(poll, POLL_INTERVAL_MS);
}
