// Alerts for failed requests and conflicting verdicts.

import { createElement } from "../dom.js";
import { formatNumber } from "../format.js";
import { formatVerdict } from "./format.js";
import { verdictStore } from "./store.js";

const MAX_CONFLICT_THUMBNAILS = 4;

function formatConflictMessage({ decision, existingRecords }) {
  const { imageIds, description } = decision.target;
  const records = Object.values(existingRecords);
  if (imageIds.length > 1) {
    return `${formatNumber(records.length)} of ${description} already had a verdict, which is kept.`;
  }
  const [record] = records;
  const noteText = record.note ? `, with the note “${record.note}”` : "";
  return `Not saved: ${description} already has the verdict ${formatVerdict(record)}${noteText}.`;
}

function createConflictAlert(conflict) {
  const { decision, existingRecords } = conflict;
  const thumbnails = (decision.target.tiles ?? [])
    .filter((tile) => existingRecords[tile.imageId])
    .slice(0, MAX_CONFLICT_THUMBNAILS)
    .map((tile) => createElement("img", { src: tile.url, alt: tile.name }));
  const message = createElement("span", {}, formatConflictMessage(conflict));
  const keepButton = createElement("button", {}, "Keep");
  keepButton.onclick = () => verdictStore.dismissConflict(conflict);
  const replaceButton = createElement("button", {}, `Replace with ${formatVerdict(decision.record)}`);
  replaceButton.onclick = () => verdictStore.overwriteConflict(conflict);
  const alert = createElement("div", { className: "notice warning verdict-alert", role: "alert" });
  alert.append(...thumbnails, message, keepButton, replaceButton);
  return alert;
}

function createErrorAlert(errorMessages) {
  const message = createElement("span", {}, errorMessages.join(" "));
  const dismissButton = createElement("button", {}, "Dismiss");
  dismissButton.onclick = () => verdictStore.dismissErrors();
  return createElement("div", { className: "notice error verdict-alert", role: "alert" }, message, dismissButton);
}

/** Displays the verdict store's errors and conflicts. */
export class AlertList {
  element = createElement("div", { className: "verdict-alerts" });
  #renderedItems = [];

  render() {
    const { errorMessages, conflicts } = verdictStore;
    const items = [...errorMessages, ...conflicts];
    // Replacing a button between pointerdown and pointerup would lose the click.
    if (this.#isRendered(items)) return;
    this.#renderedItems = items;
    const alerts = conflicts.map(createConflictAlert);
    if (errorMessages.length > 0) alerts.unshift(createErrorAlert(errorMessages));
    this.element.replaceChildren(...alerts);
  }

  #isRendered(items) {
    if (items.length !== this.#renderedItems.length) return false;
    return items.every((item, index) => item === this.#renderedItems[index]);
  }
}
