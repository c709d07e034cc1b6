// Scroll restoration for Streamlit's pages, which share one document and therefore get none from the browser.

import { getScrollContainer } from "../shared/dom.js";
import { getEntryKey } from "./history_entries.js";

// A page grows as its elements arrive, so the saved offset is reapplied until the timeout or the user's next input.
const SCROLL_RESTORE_TIMEOUT_MS = 8000;
const SCROLL_RESTORE_INTERVAL_MS = 50;
const USER_INPUT_EVENTS = ["wheel", "touchstart", "pointerdown", "keydown"];

let restoreTimer = null;
let displayedPath = null;

function getStorageKey() {
  return `oodscope-scroll-${getEntryKey()}`;
}

function stopRestoring() {
  clearInterval(restoreTimer);
  restoreTimer = null;
}

function restoreScrollOffset() {
  stopRestoring();
  displayedPath = location.pathname;
  const savedOffset = Number(sessionStorage.getItem(getStorageKey()));
  getScrollContainer().scrollTop = savedOffset;
  if (savedOffset === 0) return;
  const deadline = Date.now() + SCROLL_RESTORE_TIMEOUT_MS;
  restoreTimer = setInterval(() => {
    if (Date.now() < deadline) {
      getScrollContainer().scrollTop = savedOffset;
    } else {
      stopRestoring();
    }
  }, SCROLL_RESTORE_INTERVAL_MS);
}

function saveScrollOffset({ target }) {
  if (restoreTimer !== null || target !== getScrollContainer()) return;
  sessionStorage.setItem(getStorageKey(), target.scrollTop);
}

/** Open a new page at the top. Within a page, carry the scroll offset over to the current history entry. */
export function handleUrlChange() {
  if (location.pathname !== displayedPath) {
    restoreScrollOffset();
  } else if (restoreTimer === null) {
    sessionStorage.setItem(getStorageKey(), getScrollContainer().scrollTop);
  }
}

function handlePopState({ isTrusted }) {
  // The dashboard's own links dispatch an untrusted event, after `handleUrlChange` has seen their URL.
  if (isTrusted) restoreScrollOffset();
}

/** Restore the scroll offset after Back, Forward or a reload. */
export function enableScrollRestoration() {
  for (const eventType of USER_INPUT_EVENTS) {
    addEventListener(eventType, stopRestoring, { capture: true, passive: true });
  }
  addEventListener("scroll", saveScrollOffset, { capture: true });
  addEventListener("popstate", handlePopState, { capture: true });
  restoreScrollOffset();
}
