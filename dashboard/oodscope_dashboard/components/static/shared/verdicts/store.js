// The browser tab's copy of the verdicts, with optimistic updates and undo.
//
// Requests are sent one at a time, in order. Each lists the verdicts that the user saw, so that the server never
// overwrites a verdict from another tab without confirmation.

import { formatCount, formatNumber } from "../format.js";
import { postJson } from "../http.js";
import { formatVerdict } from "./format.js";

/**
 * @typedef {object} VerdictRecord
 * @property {"ood" | "id" | "unsure"} verdict
 * @property {string} note
 * @property {string} label The class name, or "".
 * @property {boolean} [clears_note] In a decision, whether an empty note removes the stored one.
 *
 * @typedef {object} Target The images that a decision applies to.
 * @property {string[]} imageIds
 * @property {string} description Names the images in status messages.
 * @property {object[]} [tiles] The images' tiles, on the Review page.
 * @property {object} [grid] The grid that contains `tiles`.
 *
 * @typedef {object} Decision One undoable user action.
 * @property {Target} target
 * @property {VerdictRecord} record
 * @property {Map<string, ?VerdictRecord>} previousRecords By image ID.
 * @property {string} studyId
 * @property {string} [actionId] Assigned by the server when the decision is saved.
 *
 * @typedef {object} Conflict Images that a decision skipped because they have a verdict that the user had not seen.
 * @property {Decision} decision
 * @property {Object<string, VerdictRecord>} existingRecords By image ID.
 */

/** Predict what the server stores when `record` replaces `previousRecord`: an empty note or label keeps the old one. */
function mergeRecords(previousRecord, record) {
  const previousNote = record.clears_note ? "" : (previousRecord?.note ?? "");
  const previousLabel = previousRecord?.verdict === record.verdict ? previousRecord.label : "";
  return { verdict: record.verdict, note: record.note || previousNote, label: record.label || previousLabel };
}

function formatSavedMessage(target, savedRecord, savedImageIds) {
  if (savedImageIds.size === 0) return "";
  const isFullySaved = target.imageIds.every((imageId) => savedImageIds.has(imageId));
  const countPrefix = isFullySaved ? "" : `${formatNumber(savedImageIds.size)} of `;
  return `Saved ${formatVerdict(savedRecord)} for ${countPrefix}${target.description}.`;
}

class VerdictStore {
  /** @type {Decision[]} */
  undoStack = [];
  /** @type {Conflict[]} */
  conflicts = [];
  errorMessages = [];
  statusMessage = "";
  /** Resolves when every queued request has finished. It is replaced whenever a request is queued. */
  lastRequest = Promise.resolve();
  /** The listener of the component that is currently mounted. */
  onChange = () => {};

  #studyId = null;
  #confirmedRecords = new Map(); // by image ID, as last reported by the server; null means no verdict
  #optimisticUpdates = []; // one Map of expected records for each pending request, oldest first

  get pendingRequestCount() {
    return this.#optimisticUpdates.length;
  }

  /** Set the study that the displayed images belong to, and discard the state of any other study. */
  setStudyId(studyId) {
    if (studyId === this.#studyId) return;
    this.#studyId = studyId;
    this.#confirmedRecords.clear();
    this.undoStack = [];
    this.conflicts = [];
  }

  /** Return the image's verdict record, including pending updates, or null if it has none. */
  getRecord(imageId) {
    const latestUpdate = this.#optimisticUpdates.findLast((update) => update.has(imageId));
    const records = latestUpdate ?? this.#confirmedRecords;
    return records.get(imageId) ?? null;
  }

  /** Return whether the server has reported on this image, even if only that it has no verdict. */
  isLoaded(imageId) {
    return this.#confirmedRecords.has(imageId);
  }

  /**
   * Cache the server's `records` for `imageIds`.
   *
   * `lastRequestAtFetch` is the value of `lastRequest` when they were fetched. If a decision has been made since, the
   * records may be stale, and only images that are not cached yet are updated.
   */
  cacheRecords(imageIds, records, lastRequestAtFetch) {
    const isUpToDate = lastRequestAtFetch === this.lastRequest && this.pendingRequestCount === 0;
    const updatedImageIds = imageIds.filter((imageId) => isUpToDate || !this.isLoaded(imageId));
    this.#confirmRecords(updatedImageIds, records);
  }

  /** Save `record` for `target`. Only verdicts in `seenRecords` are replaced; others that differ become a conflict. */
  submitDecision(target, record, seenRecords = {}) {
    const previousRecords = new Map();
    const expectedRecords = new Map();
    for (const imageId of target.imageIds) {
      const currentRecord = this.getRecord(imageId);
      if (currentRecord && !seenRecords[imageId]) continue;
      previousRecords.set(imageId, currentRecord);
      expectedRecords.set(imageId, mergeRecords(seenRecords[imageId], record));
    }
    const decision = { target, record, previousRecords, studyId: this.#studyId };
    this.undoStack.push(decision);
    this.#enqueueRequest({
      imageIds: target.imageIds,
      expectedRecords,
      failureMessage: `${formatVerdict(record)} for ${target.description} was not saved.`,
      sendRequest: () => this.#postDecision(decision, seenRecords),
    });
  }

  /** Dismiss `conflict`, leaving the existing verdicts unchanged. */
  dismissConflict(conflict) {
    this.#removeConflict(conflict);
    this.onChange();
  }

  /** Resolve `conflict` by replacing the existing verdicts with the decision's. */
  overwriteConflict(conflict) {
    this.#removeConflict(conflict);
    const { target, record } = conflict.decision;
    const imageIds = Object.keys(conflict.existingRecords);
    const countPrefix = imageIds.length < target.imageIds.length ? `${imageIds.length} of ` : "";
    const description = `${countPrefix}${target.description}`;
    this.submitDecision({ ...target, imageIds, description }, record, conflict.existingRecords);
  }

  dismissErrors() {
    this.errorMessages = [];
    this.onChange();
  }

  /** Revert the most recent decision and return it, or return undefined if there is none. */
  undoDecision() {
    const decision = this.undoStack.pop();
    if (!decision) return undefined;
    const summary = `${formatVerdict(decision.record)} for ${decision.target.description}`;
    this.#enqueueRequest({
      imageIds: decision.target.imageIds,
      expectedRecords: decision.previousRecords,
      failureMessage: `Could not undo ${summary}.`,
      sendRequest: () => this.#postUndo(decision, summary),
    });
    return decision;
  }

  async #postDecision(decision, seenRecords) {
    const { target, record, studyId } = decision;
    const request = { ...record, image_ids: target.imageIds, seen_verdicts: seenRecords, study_id: studyId };
    const response = await postJson("verdicts", request);
    decision.actionId = response.actionId;
    const savedImageIds = new Set(response.savedImageIds);
    const skippedEntries = Object.entries(response.verdicts).filter(([imageId]) => !savedImageIds.has(imageId));
    if (skippedEntries.length > 0) {
      this.conflicts.push({ decision, existingRecords: Object.fromEntries(skippedEntries) });
    }
    // The server derives the verdict from the class name, so it can differ from the requested one.
    const savedRecord = { verdict: response.verdict, label: response.label };
    this.statusMessage = formatSavedMessage(target, savedRecord, savedImageIds);
    return response.verdicts;
  }

  async #postUndo(decision, summary) {
    const { imageIds } = decision.target;
    const response = await postJson("undo", { image_ids: imageIds, action_id: decision.actionId ?? "" });
    this.conflicts = this.conflicts.filter((conflict) => conflict.decision !== decision);
    const isPartial = response.count < imageIds.length;
    const countSuffix = isPartial ? `, which had changed ${formatCount(response.count, "image")}` : "";
    this.statusMessage = `Undid ${summary}${countSuffix}.`;
    return response.verdicts;
  }

  /** Apply `expectedRecords` now, and call `sendRequest` after all earlier requests. It returns the stored records. */
  #enqueueRequest({ imageIds, expectedRecords, failureMessage, sendRequest }) {
    this.#optimisticUpdates.push(expectedRecords);
    this.lastRequest = this.lastRequest.then(async () => {
      try {
        this.#confirmRecords(imageIds, await sendRequest());
      } catch (error) {
        this.errorMessages.push(`${failureMessage} ${error.message}`);
      }
      this.#optimisticUpdates.shift();
      this.onChange();
    });
    this.onChange();
  }

  #confirmRecords(imageIds, records) {
    for (const imageId of imageIds) {
      this.#confirmedRecords.set(imageId, records[imageId] ?? null);
    }
  }

  #removeConflict(conflict) {
    this.conflicts = this.conflicts.filter((otherConflict) => otherConflict !== conflict);
  }
}

/** The tab's only store. Streamlit changes pages without reloading the document, so undo works across pages. */
export const verdictStore = new VerdictStore();

// Ask for confirmation before closing a tab that has unsaved verdicts.
addEventListener("beforeunload", (event) => {
  if (verdictStore.pendingRequestCount > 0) event.preventDefault();
});
