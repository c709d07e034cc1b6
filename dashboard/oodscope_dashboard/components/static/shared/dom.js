// DOM helpers.

const MAX_PIXELATED_WIDTH_PIXELS = 64;

/** Create an element with `properties` and `children`. String children become text nodes, never HTML. */
export function createElement(tagName, properties = {}, ...children) {
  const element = document.createElement(tagName);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/**
 * Return the view mounted in `parentElement`, or mount the result of `createView()` if there is none.
 *
 * Streamlit calls a component's render function on every rerun, so state must outlive each call. A view is an object
 * with a root `element` that matches `selector`.
 */
export function getOrMountView(parentElement, selector, createView) {
  const mountedElement = parentElement.querySelector(selector);
  if (mountedElement) return mountedElement.view;
  const view = createView();
  view.element.view = view;
  parentElement.append(view.element);
  return view;
}

/** Return Streamlit's main section, which is the page's scroll container. */
export function getScrollContainer() {
  return document.querySelector('[data-testid="stMain"]');
}

/** Resolve when `image` has loaded or failed to load. */
export async function waitForImage(image) {
  if (image.complete) return;
  await new Promise((resolve) => {
    image.addEventListener("load", resolve);
    image.addEventListener("error", resolve);
  });
}

/** Resolve before the browser's next repaint. */
export function waitForAnimationFrame() {
  return new Promise((resolve) => requestAnimationFrame(resolve));
}

/** Make `element` scale without smoothing if the loaded `image` has a low resolution. */
export function updatePixelation(image, element = image) {
  element.classList.toggle("pixelated", image.naturalWidth <= MAX_PIXELATED_WIDTH_PIXELS);
}
