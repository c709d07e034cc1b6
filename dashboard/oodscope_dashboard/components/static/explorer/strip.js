// The strip that lists the selection's conditions, with its counts and metrics.

import { createElement } from "../shared/dom.js";
import { formatCount, formatNumber } from "../shared/format.js";
import { OUTCOME_COLUMN, formatPercent, getOutcomeCounts } from "./columns.js";
import { createButton } from "./elements.js";
import { isEmptySelection, setLabels, setLasso, setScores } from "./selection.js";

const PURITY_DESCRIPTION = "The mean share of an image's 10 nearest pool neighbours that are in its own set";

function describeScores([minScore, maxScore]) {
  if (minScore === null) return `Score ≤ ${maxScore}`;
  return maxScore === null ? `Score ≥ ${minScore}` : `Score from ${minScore} to ${maxScore}`;
}

function createStatistic(name, text, title = "") {
  const statistic = createElement("span", { title }, text);
  statistic.dataset.statistic = name;
  return statistic;
}

export class StripView {
  #explorer;
  #conditions = createElement("div", { className: "conditions" });
  #statistics = createElement("div", { className: "statistics", role: "status" });

  constructor(explorer) {
    this.#explorer = explorer;
    const downloadButton = createButton("Download CSV", () => explorer.runAction(() => this.#downloadCsv()));
    this.element = createElement("div", { className: "strip" }, this.#statistics, this.#conditions, downloadButton);
  }

  renderConditions() {
    const explorer = this.#explorer;
    const selection = explorer.state.select;
    const chips = this.#listConditions().map(({ text, remainder }) => {
      const properties = { className: "chip", ariaLabel: `Clear ${text}`, title: text };
      const chip = createButton(createElement("span", {}, text), () => explorer.setSelection(remainder), properties);
      chip.append("✕");
      return chip;
    });
    if (chips.length > 1) chips.push(createButton("Clear all", () => explorer.setSelection({}), { className: "link" }));
    this.#conditions.replaceChildren(...(isEmptySelection(selection) ? [] : chips));
  }

  renderStatistics(totals, summary) {
    const [idBelow, idAbove, targetBelow, targetAbove] = getOutcomeCounts(summary);
    const prefix = isEmptySelection(this.#explorer.state.select) ? "All" : `${formatNumber(summary.count)} of`;
    const statistics = [
      createStatistic("count", `${prefix} ${formatCount(totals.count, "image")}`),
      createStatistic("id", `${formatNumber(idBelow + idAbove)} ID`),
      createStatistic("target", `${formatNumber(targetBelow + targetAbove)} ${this.#explorer.names.targetSet}`),
    ];
    if (summary.detection) {
      const { metrics, completedWith } = summary.detection;
      const suffix = completedWith ? ` against all ${completedWith}` : "";
      statistics.push(createStatistic("auroc", `AUROC ${metrics.auroc.toFixed(3)}${suffix}`));
    }
    if (summary.purity !== null) {
      const text = `neighbour purity ${formatPercent(summary.purity, 1)}`;
      statistics.push(createStatistic("purity", text, PURITY_DESCRIPTION));
    }
    this.#statistics.replaceChildren(...statistics);
  }

  /** Return each condition's `text`, and the selection without it (`remainder`). */
  #listConditions() {
    const { names, state } = this.#explorer;
    const selection = state.select;
    const conditions = (selection.lassos ?? []).map(({ plot }) => {
      return { text: this.#describeLasso(plot), remainder: setLasso(selection, plot, null) };
    });
    if (selection.scores) {
      conditions.push({ text: describeScores(selection.scores), remainder: setScores(selection, null) });
    }
    for (const [columnName, labels] of Object.entries(selection.values ?? {})) {
      const valuesText = labels.map((label) => names.formatValue(columnName, label)).join(" or ");
      const text = columnName === OUTCOME_COLUMN ? valuesText : `${names.formatColumn(columnName)}: ${valuesText}`;
      conditions.push({ text, remainder: setLabels(selection, columnName, []) });
    }
    return conditions;
  }

  #describeLasso(plot) {
    const { data, names } = this.#explorer;
    if ("first" in plot) return `Lasso in ${names.formatDetector(plot.first)} and ${names.formatDetector(plot.second)}`;
    if (plot.model !== data.source.model) return `Lasso in ${plot.model}`;
    return plot.seed === data.source.seed ? "Lasso" : `Lasso in seed ${plot.seed}`;
  }

  async #downloadCsv() {
    const response = await this.#explorer.client.post("download", { selection: this.#explorer.state.select });
    const url = URL.createObjectURL(new Blob([await response.blob()], { type: "text/csv" }));
    createElement("a", { href: url, download: "selection.csv" }).click();
    URL.revokeObjectURL(url);
  }
}
