// Gives each browser history entry a key, and limits each user action to one entry.
//
// On a page change, Streamlit calls `pushState` once for the new path and once for each query parameter that the server
// sets, in no fixed order. Back would then lead to an intermediate URL that has only some of the parameters.

const USER_ACTION_EVENTS = ["pointerdown", "click", "keydown"];

function createEntryKey() {
  // `crypto.randomUUID` is missing on plain HTTP, which guests use.
  return Math.random().toString(36).slice(2);
}

/** Return the key of the current history entry. It survives reloads, Back and Forward. */
export function getEntryKey() {
  return history.state?.entryKey;
}

/**
 * Make `history.pushState` replace the current entry, except on its first call after each user action.
 *
 * `handleUrlChange` is called after each `pushState` and `replaceState`.
 */
export function manageHistoryEntries(handleUrlChange) {
  const pushState = history.pushState.bind(history);
  const replaceState = history.replaceState.bind(history);
  let canAddEntry = false;

  function allowNewEntry() {
    canAddEntry = true;
  }

  for (const eventType of USER_ACTION_EVENTS) {
    addEventListener(eventType, allowNewEntry, { capture: true });
  }
  replaceState({ ...history.state, entryKey: getEntryKey() ?? createEntryKey() }, "");
  history.replaceState = (state, title, url) => {
    replaceState({ ...state, entryKey: getEntryKey() ?? createEntryKey() }, title, url);
    handleUrlChange();
  };
  history.pushState = (state, title, url) => {
    if (!canAddEntry) {
      history.replaceState(state, title, url);
      return;
    }
    canAddEntry = false;
    pushState({ ...state, entryKey: createEntryKey() }, title, url);
    handleUrlChange();
  };
}
