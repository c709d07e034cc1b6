// The row of audit sets above the grid, each with its diagnosis and review progress.

import { createElement } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";

function formatProgress(progress) {
  if (!progress) return "";
  if (progress.flagged === 0) return "no flags";
  return `${formatNumber(progress.reviewed)} of ${formatNumber(progress.flagged)} reviewed`;
}

/** Displays one toggle button for each audit set. A click filters the grid to that set, or removes the filter. */
export class AuditSetList {
  element = createElement("div", { className: "audit-set-list" });
  /** `{reviewed, flagged}` counts by set name. */
  progressBySet = {};

  #onSelect;
  #auditSets = [];
  #selectedNames = []; // runs ahead of the server's filter after `selectNext`
  #serverSelectionKey = null;
  #renderKey = null;

  /** `onSelect` receives the names of the sets to display. An empty array means all sets. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
  }

  update(auditSets, selectedNames) {
    this.#auditSets = auditSets;
    this.#selectedNames = selectedNames;
    this.render();
    const selectionKey = JSON.stringify(selectedNames);
    if (selectionKey === this.#serverSelectionKey) return;
    this.#serverSelectionKey = selectionKey;
    const selectedButton = this.element.querySelector('[aria-pressed="true"]');
    selectedButton?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** Select the next set, or all sets after the last one. */
  selectNext() {
    const names = this.#auditSets.map(({ name }) => name);
    if (names.length < 2) return;
    const nextIndex = names.indexOf(this.#selectedNames.at(-1)) + 1;
    this.#selectedNames = names.slice(nextIndex, nextIndex + 1);
    this.#onSelect(this.#selectedNames);
  }

  render() {
    const renderKey = JSON.stringify([this.#auditSets, this.#selectedNames, this.progressBySet]);
    if (renderKey === this.#renderKey) return;
    this.#renderKey = renderKey;
    const { scrollLeft } = this.element;
    const buttons = this.#auditSets.map((auditSet) => this.#createButton(auditSet));
    this.element.replaceChildren(...buttons);
    this.element.scrollLeft = scrollLeft;
  }

  #createButton({ name, finding, findingTitle, diagnosis }) {
    const progress = this.progressBySet[name];
    const isSelected = this.#selectedNames.includes(name);

    const findingBadge = createElement("span", { className: "finding" }, findingTitle);
    findingBadge.dataset.finding = finding;
    const header = createElement("div", { className: "audit-set-title" });
    header.append(createElement("b", {}, name), findingBadge, createElement("small", {}, formatProgress(progress)));

    const button = createElement("button", { className: "audit-set", title: `${name}: ${diagnosis}` });
    button.append(header, createElement("p", {}, diagnosis));
    button.ariaPressed = String(isSelected);
    const reviewedPercent = progress?.flagged ? (100 * progress.reviewed) / progress.flagged : 0;
    button.style.setProperty("--progress", `${reviewedPercent}%`);
    button.onclick = () => {
      if (this.#auditSets.length > 1) this.#onSelect(isSelected ? [] : [name]);
    };
    return button;
  }
}
