// Keyboard shortcuts, their buttons, and text inputs.

import { createElement } from "./dom.js";

/**
 * @typedef {object} Action
 * @property {string} key The shortcut, as a case-insensitive `KeyboardEvent.key`.
 * @property {(event: Event) => void} run Receives the keyboard or click event.
 * @property {string} [label] The button's text.
 * @property {boolean} [allowsKeyRepeat] Whether holding the key runs the action repeatedly.
 * @property {boolean} [ignoresDoubleClick] Whether the second click of a double click is dropped.
 */

// Elements that handle key presses themselves.
const KEY_CONSUMER_SELECTOR = 'input, textarea, select, [contenteditable], [role="dialog"], [role="listbox"]';

// A select box keeps the focus after a choice, and would receive the shortcuts that follow as typed text.
const selectBoxObserver = new MutationObserver((mutations) => {
  for (const { target, oldValue } of mutations) {
    const hasClosed = oldValue === "true" && target.ariaExpanded === "false";
    if (hasClosed && target.matches('[role="combobox"]:not([role="dialog"] *)')) target.blur();
  }
});

/** Create a button that runs `action` and displays its shortcut. */
export function createActionButton(action) {
  const shortcutHint = createElement("kbd", { ariaHidden: "true" }, action.key.toUpperCase());
  const button = createElement("button", {}, action.label, shortcutHint);
  button.onclick = (event) => {
    const isRepeatedClick = event.detail > 1;
    if (action.ignoresDoubleClick && isRepeatedClick) return;
    action.run(event);
  };
  return button;
}

/** Listen for the shortcuts of `actions` on the whole window, until `element` is removed from the document. */
export function bindShortcuts(element, actions) {
  function handleKeyDown(event) {
    if (!element.isConnected) {
      removeEventListener("keydown", handleKeyDown);
      return;
    }
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.closest?.(KEY_CONSUMER_SELECTOR)) return;
    const action = actions.find(({ key }) => key.toLowerCase() === event.key?.toLowerCase());
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || action.allowsKeyRepeat) action.run(event);
  }
  addEventListener("keydown", handleKeyDown);
  selectBoxObserver.observe(document.body, {
    subtree: true,
    attributeFilter: ["aria-expanded"],
    attributeOldValue: true,
  });
}

/** Create a text input that loses focus on Enter or Escape, so that the shortcuts work again. */
export function createTextInput({ ariaLabel, placeholder, onEnter, onEscape }) {
  const input = createElement("input", { type: "text", ariaLabel, placeholder, autocomplete: "off" });
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Enter") {
      input.blur();
      onEnter(event);
    } else if (event.key === "Escape") {
      input.blur();
      onEscape?.(event);
    }
  };
  return input;
}
