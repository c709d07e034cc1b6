// A function for Playwright's `evaluate`. It returns one message for each text that is clipped or overlaps another.
() => {
  const TOLERANCE_PIXELS = 1.5;
  const SLANTED_GLYPH_SIDE_PIXELS = 8;
  const LINE_BOX_INSET_FRACTION = 0.2; // glyphs do not fill the height of their line box
  const problems = new Set();

  function isVisible(element) {
    const isRendered = element.checkVisibility({ opacityProperty: true, visibilityProperty: true });
    return isRendered && element.getBoundingClientRect().width > 1;
  }

  function hasTooltip(element, text) {
    // Some tooltips are set only on hover.
    element.dispatchEvent(new PointerEvent("pointerover", { bubbles: true }));
    return element.closest("[title]")?.title.includes(text);
  }

  function getLineRects(textNode, startOffset = 0, endOffset = textNode.length) {
    const range = new Range();
    range.setStart(textNode, startOffset);
    range.setEnd(textNode, endOffset);
    return [...range.getClientRects()].filter((rect) => rect.width > 0);
  }

  /** Return one small square at the centre of each character: slanted text fills little of its bounding box. */
  function getSlantedGlyphRects(textNode) {
    const side = SLANTED_GLYPH_SIDE_PIXELS;
    const glyphRects = [];
    for (let offset = 0; offset < textNode.length; offset += 1) {
      for (const { x, y, width, height } of getLineRects(textNode, offset, offset + 1)) {
        glyphRects.push(new DOMRect(x + (width - side) / 2, y + (height - side) / 2, side, side));
      }
    }
    return glyphRects;
  }

  /** Return rectangles that approximate the area covered by the glyphs of `textNode`. */
  function getGlyphRects(textNode) {
    const { a: cosine, b: sine } = textNode.parentElement.getScreenCTM?.() ?? { a: 1, b: 0 };
    const isSlanted = Math.abs(cosine * sine) > 0.01;
    if (isSlanted) return getSlantedGlyphRects(textNode);
    const isVertical = Math.abs(sine) > 0.5;
    return getLineRects(textNode).map(({ x, y, width, height }) => {
      const insetX = isVertical ? LINE_BOX_INSET_FRACTION * width : 0;
      const insetY = isVertical ? 0 : LINE_BOX_INSET_FRACTION * height;
      return new DOMRect(x + insetX, y + insetY, width - 2 * insetX, height - 2 * insetY);
    });
  }

  function intersectRects(first, second) {
    return {
      left: Math.max(first.left, second.left),
      right: Math.min(first.right, second.right),
      top: Math.max(first.top, second.top),
      bottom: Math.min(first.bottom, second.bottom),
    };
  }

  function isPageContainer(element) {
    return element.matches('[data-testid="stMain"]');
  }

  /** Return the `bounds` to which `element` clips its content and the axes on which it scrolls, or null. */
  function getClipRegion(element, style) {
    const isLegend = element.matches("g.legend");
    if (!isLegend && (style.overflow === "visible" || style.display === "inline")) return null;
    const boundsElement = isLegend ? element.querySelector(".bg") : element;
    const hasLegendScrollbar = isLegend && element.querySelector(".scrollbar").getBBox().height > 0;
    return {
      bounds: boundsElement.getBoundingClientRect(),
      // Text that needs horizontal scrolling of the whole page counts as clipped.
      scrollsX: !isPageContainer(element) && /auto|scroll/.test(style.overflowX),
      scrollsY: isLegend ? hasLegendScrollbar : /auto|scroll/.test(style.overflowY),
    };
  }

  function isClippedBy(rect, { bounds, scrollsX, scrollsY }) {
    const overflowsX = rect.left < bounds.left - TOLERANCE_PIXELS || rect.right > bounds.right + TOLERANCE_PIXELS;
    const overflowsY = rect.top < bounds.top - TOLERANCE_PIXELS || rect.bottom > bounds.bottom + TOLERANCE_PIXELS;
    return (overflowsX && !scrollsX) || (overflowsY && !scrollsY);
  }

  /** Return the visible part of `glyphRect`, or null. Report `text` unless scrolling or a tooltip reveals the rest. */
  function clipToAncestors(glyphRect, element, text) {
    let visibleRect = glyphRect;
    let hasEllipsis = false;
    for (let ancestor = element; ancestor; ancestor = ancestor.parentElement) {
      const style = getComputedStyle(ancestor);
      hasEllipsis ||= style.textOverflow === "ellipsis" || style.webkitLineClamp !== "none";
      const clipRegion = getClipRegion(ancestor, style);
      if (!clipRegion) continue;
      if (isClippedBy(visibleRect, clipRegion) && !(hasEllipsis && hasTooltip(element, text))) {
        problems.add(`clipped: ${text}`);
      }
      // Text below the viewport is still checked for overlaps.
      if (isPageContainer(ancestor)) break;
      visibleRect = intersectRects(visibleRect, clipRegion.bounds);
      if (visibleRect.left >= visibleRect.right || visibleRect.top >= visibleRect.bottom) return null;
    }
    return visibleRect;
  }

  /** Report a truncated chart label unless some hover text has it in full. */
  function checkChartLabel(element, text) {
    const plot = element.closest(".js-plotly-plot");
    if (!plot || !text.includes("…")) return;
    const fragments = text.split("…");
    const hoverTexts = plot.data.flatMap((trace) => trace.hovertext ?? []).flat();
    const isFullLabel = (hoverText) => !hoverText.includes("…") && fragments.every((part) => hoverText.includes(part));
    if (!hoverTexts.some(isFullLabel)) problems.add(`clipped: ${text}`);
  }

  function checkOverlaps(textBoxes) {
    for (const [index, first] of textBoxes.entries()) {
      for (const second of textBoxes.slice(index + 1)) {
        if (first.textNode === second.textNode) continue;
        const { left, right, top, bottom } = intersectRects(first.rect, second.rect);
        const overlapPixels = Math.min(right - left, bottom - top);
        if (overlapPixels > TOLERANCE_PIXELS) problems.add(`overlapping: ${first.text} and ${second.text}`);
      }
    }
  }

  function checkInput(input) {
    if (!isVisible(input) || input.scrollWidth <= input.clientWidth + TOLERANCE_PIXELS) return;
    const hasEllipsis = getComputedStyle(input).textOverflow === "ellipsis";
    if (!hasEllipsis || !hasTooltip(input, input.value)) problems.add(`clipped: ${input.value}`);
  }

  const textBoxes = [];
  const walker = document.createTreeWalker(document.querySelector('[data-testid="stApp"]'), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const textNode = walker.currentNode;
    const element = textNode.parentElement;
    const text = textNode.data.trim();
    // KaTeX overlaps symbols intentionally.
    if (!text || !isVisible(element) || element.closest("canvas, .katex")) continue;
    for (const glyphRect of getGlyphRects(textNode)) {
      const rect = clipToAncestors(glyphRect, element, text);
      if (rect) textBoxes.push({ rect, textNode, text });
    }
    checkChartLabel(element, text);
  }
  checkOverlaps(textBoxes);
  for (const input of document.querySelectorAll("input")) checkInput(input);
  return [...problems];
};
