// The confusion counts at the threshold. Each cell selects its images.

import { createElement } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";
import { OUTCOME_COLUMN, formatPercent, getOutcomeCounts } from "./columns.js";
import { createNumberInput, isAdditiveClick, replaceChildrenKeepingFocus, setInputValue } from "./elements.js";
import { getLabels, toggleLabel } from "./selection.js";

/** Describe the precision of the threshold that gives `outcomeCounts`, if a fraction `prevalence` of images is OOD. */
function describePrecision([trueNegatives, falsePositives, falseNegatives, truePositives], prevalence) {
  const truePositiveFraction = (prevalence * truePositives) / (truePositives + falseNegatives);
  const falsePositiveFraction = ((1 - prevalence) * falsePositives) / (falsePositives + trueNegatives);
  const flaggedFraction = truePositiveFraction + falsePositiveFraction;
  if (flaggedFraction === 0) return "nothing is flagged.";
  return `${formatPercent(truePositiveFraction / flaggedFraction, 1)} of all flags are right.`;
}

export class ConfusionView {
  #explorer;
  #cells = createElement("div", { className: "cells" });
  #precisionText = createElement("span");
  #prevalenceInput;
  #precision;

  constructor(explorer) {
    this.#explorer = explorer;
    const inputProperties = { ariaLabel: "OOD rate in your data (%)", min: 0, max: 100, step: "any" };
    this.#prevalenceInput = createNumberInput(inputProperties, (prevalence) => explorer.setState({ prevalence }));
    this.#precision = createElement("label", {}, "At ", this.#prevalenceInput, "% OOD, ", this.#precisionText);
    this.element = createElement("section", { className: "confusion" }, this.#cells, this.#precision);
  }

  render(totals, summary) {
    const { data, state } = this.#explorer;
    const { labels } = summary.columns.find(({ name }) => name === OUTCOME_COLUMN);
    const counts = getOutcomeCounts(summary);
    const totalCounts = getOutcomeCounts(totals);
    const cells = labels.map((label, index) => {
      const cell = this.#createCell(label, counts[index], summary.count < totals.count ? totalCounts[index] : null);
      cell.style.borderLeftColor = data.setColors[index >> 1];
      return cell;
    });
    replaceChildrenKeepingFocus(this.#cells, cells);
    this.#precision.hidden = !data.hasOodLabels;
    setInputValue(this.#prevalenceInput, state.prevalence);
    this.#precisionText.textContent = describePrecision(totalCounts, state.prevalence / 100);
  }

  #createCell(label, count, totalCount) {
    const explorer = this.#explorer;
    const isSelected = getLabels(explorer.state.select, OUTCOME_COLUMN).includes(label);
    const totalText = totalCount === null ? "" : ` of ${formatNumber(totalCount)}`;
    const countText = createElement("span", {}, createElement("b", {}, formatNumber(count)), totalText);
    const title = explorer.data.hasOodLabels ? `${label}s` : `${label} threshold`;
    const cell = createElement("button", { ariaPressed: String(isSelected) }, countText, title);
    cell.dataset.key = label;
    cell.onclick = (event) => {
      explorer.setSelection(toggleLabel(explorer.state.select, OUTCOME_COLUMN, label, isAdditiveClick(event)));
    };
    return cell;
  }
}
