// The Review page: a grid of flagged images, a large view of the current one, and keyboard shortcuts for verdicts.

import { getOrMountView } from "../shared/dom.js";
import { Workbench } from "./workbench.js";

/** Mount the workbench if necessary, and apply the filters in `component.data`. */
export default function renderReview(component) {
  const workbench = getOrMountView(component.parentElement, ".review", () => new Workbench(component.data));
  workbench.update(component);
}
