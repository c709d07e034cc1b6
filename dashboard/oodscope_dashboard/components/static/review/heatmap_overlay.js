import { createElement, updatePixelation, waitForImage } from "../shared/dom.js";

/** The heatmap that covers the current image. It loads in the background, and never delays a verdict. */
export class HeatmapOverlay {
  element = createElement("div", { className: "heatmap" });
  isEnabled = false;

  #requestedUrl = null;
  #isLoading = false;

  /** Display the heatmap at `heatmapUrl` if the overlay is enabled. A null URL hides the overlay. */
  render(heatmapUrl) {
    const url = this.isEnabled ? heatmapUrl : null;
    this.element.hidden = url === null;
    if (url === this.#requestedUrl) return;
    this.#requestedUrl = url;
    this.#setContent("Computing the heatmap…");
    this.#loadImage();
  }

  #setContent(caption, ...images) {
    this.element.replaceChildren(...images, createElement("small", {}, caption));
  }

  // Only one request is pending at a time: the first can take a minute, and several would occupy all of the
  // browser's connections to the server and block verdicts.
  async #loadImage() {
    const url = this.#requestedUrl;
    if (url === null || this.#isLoading) return;
    this.#isLoading = true;
    const image = createElement("img", { src: url, alt: "" });
    await waitForImage(image);
    this.#isLoading = false;
    if (url !== this.#requestedUrl) {
      this.#loadImage();
    } else if (image.naturalWidth > 0) {
      updatePixelation(image);
      this.#setContent("Heatmap", image);
    } else {
      this.#setContent("The heatmap could not be computed.");
    }
  }
}
