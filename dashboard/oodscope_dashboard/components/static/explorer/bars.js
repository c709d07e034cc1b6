// The worst slices, and a bar chart of each column. A slice or a bar selects its images.

import { createElement } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";
import { OUTCOME_COLUMN, PERCENTILE_COLUMN, formatPercent, sumNumbers } from "./columns.js";
import { createButton, isAdditiveClick, replaceChildrenKeepingFocus } from "./elements.js";
import { getLabels, toggleLabel } from "./selection.js";

const COLLAPSED_BAR_COUNT = 8;
const COLLAPSED_SLICE_COUNT = 2;
// The confusion counts and the histogram display these.
const COLUMNS_WITHOUT_BARS = [OUTCOME_COLUMN, PERCENTILE_COLUMN];
const NO_COUNTS = [0, 0, 0, 0];

function mapCountsByLabel({ labels, counts }) {
  return new Map(labels.map((label, index) => [label, counts[index]]));
}

export class BarsView {
  #explorer;
  #totals = null;
  #summary = null;
  #expandedColumns = new Set();
  #labelOrders = new Map(); // by column name, as last displayed
  #areSlicesExpanded = false;
  #slices = createElement("div", { className: "slices" });
  #charts = createElement("div", { className: "bar-charts" });

  constructor(explorer) {
    this.#explorer = explorer;
    this.element = createElement("section", { className: "bars" }, this.#slices, this.#charts);
  }

  render(totals, summary) {
    this.#totals = totals;
    this.#summary = summary;
    const columns = totals.columns.filter(({ name }) => !COLUMNS_WITHOUT_BARS.includes(name));
    replaceChildrenKeepingFocus(this.#charts, columns.map(this.#createChart, this));
  }

  /** List `slices`, or `message` if there are none. Without either, the list is hidden. */
  renderSlices(slices, message) {
    const explorer = this.#explorer;
    const displayedSlices = this.#areSlicesExpanded ? slices : slices.slice(0, COLLAPSED_SLICE_COUNT);
    const items = displayedSlices.map(({ sentence, values }) => {
      const isSelected = JSON.stringify(values) === JSON.stringify(explorer.state.select.values);
      const select = () => explorer.setSelection(isSelected ? {} : { values });
      const button = createButton(sentence, select, { className: "slice", ariaPressed: String(isSelected) });
      button.dataset.key = sentence;
      return button;
    });
    if (slices.length === 0) items.push(createElement("p", {}, message));
    if (displayedSlices.length < slices.length) {
      const expand = () => {
        this.#areSlicesExpanded = true;
        this.renderSlices(slices, message);
      };
      items.push(createButton(`Show all ${slices.length}`, expand, { className: "link" }));
    }
    this.#slices.hidden = slices.length === 0 && !message;
    replaceChildrenKeepingFocus(this.#slices, [createElement("h4", {}, "Worst slices"), ...items]);
  }

  /** Return the fraction of errors or, without ground truth, of audit images above the threshold. NaN if undefined. */
  #computeRate(counts) {
    const [, idAbove, targetBelow, targetAbove] = counts;
    if (this.#explorer.data.hasOodLabels) return (idAbove + targetBelow) / sumNumbers(counts);
    return targetAbove / (targetBelow + targetAbove);
  }

  /** Return the labels of `column`: in their own order if they are few or ordered, and else by selected count. */
  #sortLabels(column, countsByLabel) {
    if (column.isOrdered || column.labels.length <= COLLAPSED_BAR_COUNT) return column.labels;
    // The bars of a filtered column keep their order, so that they do not move under the pointer.
    const previousOrder = this.#labelOrders.get(column.name) ?? [];
    const labelSet = new Set(column.labels);
    const hasSameLabels = previousOrder.length === labelSet.size && previousOrder.every((label) => labelSet.has(label));
    if (hasSameLabels && getLabels(this.#explorer.state.select, column.name).length > 0) return previousOrder;
    const entries = column.labels.map((label) => {
      const counts = countsByLabel.get(label) ?? NO_COUNTS;
      return { label, count: sumNumbers(counts), rate: this.#computeRate(counts) || 0 };
    });
    entries.sort((first, second) => second.count - first.count || second.rate - first.rate);
    return entries.map(({ label }) => label);
  }

  #createChart(column) {
    const { data, names, state } = this.#explorer;
    const totalsByLabel = mapCountsByLabel(column);
    const countsByLabel = mapCountsByLabel(this.#summary.columns.find(({ name }) => name === column.name));
    const labels = this.#sortLabels(column, countsByLabel);
    this.#labelOrders.set(column.name, labels);
    const selectedLabels = getLabels(state.select, column.name);
    const isExpanded = column.isOrdered || this.#expandedColumns.has(column.name);
    const displayedLabels = labels.filter((label, index) => {
      return isExpanded || index < COLLAPSED_BAR_COUNT || selectedLabels.includes(label);
    });
    const maxCount = Math.max(...column.counts.map(sumNumbers));
    const bars = displayedLabels.map((label) => {
      const counts = countsByLabel.get(label) ?? NO_COUNTS;
      return this.#createBar(column.name, label, counts, sumNumbers(totalsByLabel.get(label)), maxCount);
    });

    const title = createElement("h4", {}, names.formatColumn(column.name));
    const rateTitle = createElement("small", {}, data.hasOodLabels ? "errors" : "above");
    const header = createElement("header", {}, title, createElement("small", {}, "images"), rateTitle);
    const chart = createElement("div", { className: "bar-chart" }, header, ...bars);
    chart.dataset.column = column.name;
    if (!column.isOrdered && labels.length > COLLAPSED_BAR_COUNT) chart.append(this.#createExpander(column));
    return chart;
  }

  #createExpander({ name, labels }) {
    const isExpanded = this.#expandedColumns.has(name);
    const toggle = () => {
      if (!this.#expandedColumns.delete(name)) this.#expandedColumns.add(name);
      this.render(this.#totals, this.#summary);
    };
    const text = isExpanded ? "Show fewer" : `Show ${formatNumber(labels.length)} values`;
    const button = createButton(text, toggle, { className: "link" });
    button.dataset.key = name;
    return button;
  }

  #createBar(columnName, label, counts, totalCount, maxCount) {
    const explorer = this.#explorer;
    const [idBelow, idAbove] = counts;
    const count = sumNumbers(counts);
    const rate = this.#computeRate(counts);
    const text = explorer.names.formatValue(columnName, label);
    const isSelected = getLabels(explorer.state.select, columnName).includes(label);
    const title = `${text}: ${formatNumber(count)} of ${formatNumber(totalCount)} images are selected`;
    const bar = createElement("button", { className: "bar", title, ariaPressed: String(isSelected) });
    bar.append(
      createElement("span", { className: "value" }, text),
      createElement("span", { className: "count" }, formatNumber(count)),
      createElement("span", { className: "rate" }, Number.isNaN(rate) ? "" : formatPercent(rate)),
    );
    const ends = { "--id-end": idBelow + idAbove, "--selected-end": count, "--total-end": totalCount };
    for (const [property, end] of Object.entries(ends)) bar.style.setProperty(property, `${(100 * end) / maxCount}%`);
    bar.dataset.key = JSON.stringify([columnName, label]);
    bar.onclick = (event) => {
      explorer.setSelection(toggleLabel(explorer.state.select, columnName, label, isAdditiveClick(event)));
    };
    return bar;
  }
}
