// Small elements and gestures that the Explorer's views share.

import { createElement } from "../shared/dom.js";
import { createTileLink } from "../shared/tiles.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MIN_DRAG_DISTANCE_PIXELS = 4;

/** Create an SVG element with `attributes` and `children`. String children become text nodes. */
export function createSvg(tagName, attributes = {}, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function createButton(text, onclick, properties = {}) {
  return createElement("button", { onclick, ...properties }, text);
}

/** Return whether the click `event` adds to a selection. */
export function isAdditiveClick(event) {
  return event.shiftKey || event.ctrlKey || event.metaKey;
}

/** Create a select box. Its focus ends after a click, so that the verdict shortcuts work again. */
export function createSelect(ariaLabel, onChange) {
  const select = createElement("select", { ariaLabel });
  let wasClicked = false;
  select.onpointerdown = () => (wasClicked = true);
  select.onkeydown = () => (wasClicked = false);
  select.onchange = () => {
    if (wasClicked) select.blur();
    onChange(select.value);
  };
  return select;
}

/** Give `select` the `options`, which are [value, text] pairs, and the selected `value`. */
export function setOptions(select, options, value) {
  // Replacing the options would close an open list.
  const optionsJson = JSON.stringify(options);
  if (select.optionsJson !== optionsJson) {
    select.replaceChildren(...options.map(([key, text]) => new Option(text, key)));
    select.optionsJson = optionsJson;
  }
  select.value = value;
}

/** Create a number input that calls `onChange` only with values that satisfy the constraints in `properties`. */
export function createNumberInput(properties, onChange) {
  const input = createElement("input", { type: "number", required: true, ...properties });
  input.onchange = () => {
    if (input.reportValidity()) onChange(input.valueAsNumber);
  };
  return input;
}

/** Set the value of `input`, unless the user has typed another value that is not submitted yet. */
export function setInputValue(input, value) {
  const isEditing = document.activeElement === input && input.defaultValue === String(value);
  input.defaultValue = value;
  if (!isEditing) input.value = value;
}

/** Replace the children of `parent`. The keyboard focus moves to the new element with the same `data-key`. */
export function replaceChildrenKeepingFocus(parent, children) {
  const focusedKey = parent.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  parent.replaceChildren(...children);
  if (focusedKey === undefined) return;
  const keyedElements = [...parent.querySelectorAll("[data-key]")];
  keyedElements.find(({ dataset }) => dataset.key === focusedKey)?.focus({ preventScroll: true });
}

/** Create a gallery tile that calls `openImage(tile)` on a plain click, instead of loading a page. */
export function createTile(tile, openImage) {
  const link = createTileLink(tile);
  link.onclick = (event) => {
    if (isAdditiveClick(event)) return;
    event.preventDefault();
    const isRepeatedClick = event.detail > 1;
    if (!isRepeatedClick) openImage(tile);
  };
  return link;
}

/** Return the position of the pointer `event` in `element`, as [x, y] in pixels. */
export function getPointerPosition(element, event) {
  const { left, top } = element.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/**
 * Track drags in `element`. `startDrag(position, event)` returns the handlers `move`, `finish`, `click` and `cancel`.
 * The first three receive a position. The browser cancels a touch that turns out to be a scroll.
 */
export function bindDrag(element, startDrag) {
  element.addEventListener("pointerdown", (downEvent) => {
    if (!downEvent.isPrimary || downEvent.button !== 0) return;
    const [startX, startY] = getPointerPosition(element, downEvent);
    const handlers = startDrag([startX, startY], downEvent);
    const listeners = new AbortController();
    let hasMoved = false;

    function listen(eventType, handlePosition) {
      const listener = (event) => handlePosition(getPointerPosition(element, event));
      element.addEventListener(eventType, listener, { signal: listeners.signal });
    }

    element.setPointerCapture(downEvent.pointerId);
    listen("pointermove", ([x, y]) => {
      hasMoved ||= Math.hypot(x - startX, y - startY) >= MIN_DRAG_DISTANCE_PIXELS;
      if (hasMoved) handlers.move([x, y]);
    });
    listen("pointerup", (position) => {
      listeners.abort();
      const handleRelease = hasMoved ? handlers.finish : handlers.click;
      handleRelease?.(position);
    });
    listen("pointercancel", () => {
      listeners.abort();
      handlers.cancel?.();
    });
  });
}
