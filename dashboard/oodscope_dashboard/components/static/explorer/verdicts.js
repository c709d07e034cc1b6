// The verdict bar for the image in the side panel or, if that is closed, for the selected audit images.

import { createElement } from "../shared/dom.js";
import { formatCount } from "../shared/format.js";
import { VerdictBar } from "../shared/verdicts/bar.js";
import { formatVerdictWithNote } from "../shared/verdicts/format.js";
import { verdictStore } from "../shared/verdicts/store.js";
import { getOutcomeCounts } from "./columns.js";
import { isEmptySelection } from "./selection.js";

/** A `VerdictController`. */
export class VerdictsView {
  #explorer;
  #target = null; // {image} or {selection, count}, once displayed; null if there is nothing to give a verdict to
  #renderedImage = null;
  #renderedKey = "";
  #lastSubmission = Promise.resolve(); // keeps Undo after a verdict whose image IDs are still loading
  #seenRequest = verdictStore.lastRequest;
  #targetText = createElement("span", { className: "verdict-target" });
  #bar;

  constructor(explorer, data) {
    this.#explorer = explorer;
    this.#bar = new VerdictBar(this, data);
    this.element = createElement("div", { className: "verdicts", hidden: true }, this.#targetText, this.#bar.element);
    verdictStore.statusMessage = "";
    verdictStore.onChange = () => this.#handleStoreChange();
  }

  /** Ignore verdicts until the next `render`, because the displayed images are about to change. */
  suspend() {
    this.#target = null;
  }

  /** `lastRequestAtFetch` is the verdict store's `lastRequest` from before `image` was requested. */
  render(summary, image, lastRequestAtFetch) {
    const { data, state } = this.#explorer;
    const [, , auditBelow, auditAbove] = getOutcomeCounts(summary);
    const count = auditBelow + auditAbove;
    this.#target = null;
    if (image?.imageId) {
      const records = { [image.imageId]: image.verdict };
      if (image !== this.#renderedImage) verdictStore.cacheRecords([image.imageId], records, lastRequestAtFetch);
      this.#target = { image };
    } else if (!image && !data.hasOodLabels && count > 0 && !isEmptySelection(state.select)) {
      this.#target = { selection: state.select, count };
    }
    const key = JSON.stringify([image?.imageId, state.select]);
    if (key !== this.#renderedKey) this.#bar.noteInput.value = "";
    this.#renderedKey = key;
    this.#renderedImage = image;
    this.element.hidden = data.hasOodLabels && !this.#target;
    this.#renderTarget();
  }

  getTargetElement() {
    return this.element;
  }

  getStoredNote() {
    return this.#getDisplayedRecord()?.note ?? "";
  }

  submitVerdict(record) {
    const target = this.#target;
    if (!target) {
      verdictStore.statusMessage = "No verdict was saved, because no audit image was selected and loaded.";
      this.#bar.render();
      return;
    }
    this.#bar.noteInput.value = "";
    if (target.image) {
      const { imageId, tile } = target.image;
      const displayedRecord = this.#getDisplayedRecord();
      const seenRecords = displayedRecord ? { [imageId]: displayedRecord } : {};
      const decisionTarget = { imageIds: [imageId], description: tile.name };
      this.#enqueue(() => verdictStore.submitDecision(decisionTarget, record, seenRecords));
      return;
    }
    const response = this.#explorer.client.fetchJson("image-ids", { selection: target.selection });
    this.#enqueue(async () => {
      const { imageIds } = await response;
      const description = `the ${formatCount(imageIds.length, "image")} in the selection`;
      verdictStore.submitDecision({ imageIds, description }, record);
    });
  }

  submitNote(note) {
    const displayedRecord = this.#getDisplayedRecord();
    if (!displayedRecord || note === displayedRecord.note) return;
    this.submitVerdict({ verdict: displayedRecord.verdict, label: "", note, clears_note: note === "" });
  }

  undoDecision() {
    if (!this.element.hidden) this.#enqueue(() => verdictStore.undoDecision());
  }

  #enqueue(submit) {
    this.#lastSubmission = this.#lastSubmission.then(submit).catch((error) => {
      verdictStore.errorMessages.push(`The verdict was not saved. ${error.message}`);
      this.#bar.render();
    });
  }

  #getDisplayedRecord() {
    return this.#target?.image ? verdictStore.getRecord(this.#target.image.imageId) : null;
  }

  #renderTarget() {
    const { image, count } = this.#target ?? {};
    let text = "Select or open audit images to give a verdict.";
    if (count) text = `One verdict for ${formatCount(count, "audit image")}:`;
    if (image) text = formatVerdictWithNote(this.#getDisplayedRecord());
    this.#targetText.textContent = text;
    this.#targetText.hidden = !image && !this.#explorer.data.canEditVerdicts;
    this.#bar.render();
  }

  #handleStoreChange() {
    if (!this.element.isConnected) return;
    if (this.#target) {
      this.#renderTarget();
    } else {
      this.#bar.render();
    }
    if (verdictStore.pendingRequestCount > 0 || verdictStore.lastRequest === this.#seenRequest) return;
    this.#seenRequest = verdictStore.lastRequest;
    this.#explorer.client.clearResponses();
    this.#explorer.refresh();
  }
}
