// The buttons, shortcuts and inputs for entering verdicts.

import { bindShortcuts, createActionButton, createTextInput } from "../controls.js";
import { createElement } from "../dom.js";
import { AlertList } from "./alerts.js";
import { VERDICT_NAMES } from "./format.js";
import { verdictStore } from "./store.js";

const PAGE_HEADER_HEIGHT_PIXELS = 60;
const VERDICT_SHORTCUTS = { ood: "o", id: "i", unsure: "u" };

function isCenterInViewport(element) {
  const { top, bottom } = element.getBoundingClientRect();
  const centerY = (top + bottom) / 2;
  return centerY > PAGE_HEADER_HEIGHT_PIXELS && centerY < innerHeight;
}

function includesIgnoringCase(names, name) {
  return names.some((candidate) => candidate.toLowerCase() === name.toLowerCase());
}

/**
 * @typedef {object} VerdictController Decides which images the bar's input applies to.
 * @property {(record: object, options: {appliesToGroup: boolean}) => void} submitVerdict
 * @property {(note: string) => void} submitNote Called on Enter if the note was edited. An empty note removes it.
 * @property {() => string} getStoredNote Returns the note of the only target image, or "".
 * @property {() => void} undoDecision
 * @property {() => Element} getTargetElement Returns the element that must be visible for a shortcut to apply.
 */

/** Collects verdicts for a `VerdictController`, and displays the verdict store's status. */
export class VerdictBar {
  #controller;
  #trainingClassNames;
  #undoButton = null; // null for guests
  #classInput;
  #isShowingStoredNote = false;
  #classOptions = createElement("datalist", { id: "oodscope-classes" });
  #status = createElement("span", { role: "status" });
  #alerts = new AlertList();

  constructor(controller, { canEditVerdicts, trainingClassNames, verdictClassNames }) {
    this.#controller = controller;
    this.#trainingClassNames = trainingClassNames;
    for (const className of new Set([...trainingClassNames, ...verdictClassNames])) {
      this.#classOptions.append(new Option(className));
    }
    this.noteInput = this.#createNoteInput();
    this.#classInput = createTextInput({
      ariaLabel: "Class",
      placeholder: "Existing or new class (L)",
      onEnter: (event) => this.#submitClassName(event),
      onEscape: () => {
        this.#classInput.value = "";
      },
    });
    this.#classInput.setAttribute("list", this.#classOptions.id);

    const row = createElement("div", { className: "row" });
    this.element = createElement("div", { className: "verdict-bar" }, row, this.#alerts.element);
    if (canEditVerdicts) {
      this.#addControls(row);
    } else {
      row.append("Guests have read-only access and cannot change verdicts.");
    }
    row.append(this.#status);
  }

  render() {
    this.#status.textContent = verdictStore.statusMessage;
    this.element.dataset.pendingRequests = verdictStore.pendingRequestCount;
    if (this.#undoButton) this.#undoButton.disabled = verdictStore.undoStack.length === 0;
    this.#alerts.render();
  }

  /** Create the note input. It shows the stored note for editing only while it has the focus. */
  #createNoteInput() {
    const input = createTextInput({
      ariaLabel: "Note",
      placeholder: "Note (N)",
      onEnter: () => {
        if (!this.#isShowingStoredNote) this.#controller.submitNote(input.value.trim());
      },
    });
    input.addEventListener("focus", () => {
      this.#isShowingStoredNote = input.value === "";
      if (!this.#isShowingStoredNote) return;
      input.value = this.#controller.getStoredNote();
      input.select();
    });
    input.addEventListener("input", () => {
      this.#isShowingStoredNote = false;
    });
    input.addEventListener("blur", () => {
      if (this.#isShowingStoredNote) input.value = "";
    });
    return input;
  }

  #addControls(row) {
    const verdictActions = Object.entries(VERDICT_NAMES).map(([verdict, label]) => ({
      key: VERDICT_SHORTCUTS[verdict],
      label,
      ignoresDoubleClick: true, // the second click would apply to the next image
      run: (event) => this.#submitVerdict(verdict, "", event),
    }));
    const undoAction = { key: "z", label: "Undo", run: () => this.#controller.undoDecision() };
    const verdictButtons = verdictActions.map(createActionButton);
    this.#undoButton = createActionButton(undoAction);
    row.append(...verdictButtons, this.#undoButton, this.#classInput, this.#classOptions, this.noteInput);
    bindShortcuts(this.element, [
      ...verdictActions,
      undoAction,
      { key: "n", run: () => this.noteInput.focus() },
      { key: "l", run: () => this.#classInput.focus() },
    ]);
  }

  #submitVerdict(verdict, label, event) {
    const targetElement = this.#controller.getTargetElement();
    if (event.type === "keydown" && !isCenterInViewport(targetElement)) {
      targetElement.scrollIntoView({ block: "center" });
      this.#status.textContent = "No verdict was saved, because this was scrolled out of view.";
      return;
    }
    const record = { verdict, label, note: this.noteInput.value.trim() };
    this.#controller.submitVerdict(record, { appliesToGroup: event.shiftKey });
  }

  /** Submit the typed class name: a training class means ID, and any other means OOD. */
  #submitClassName(event) {
    const className = this.#classInput.value.trim();
    this.#classInput.value = "";
    if (!className) return;
    const suggestedNames = Array.from(this.#classOptions.options, (option) => option.value);
    if (!includesIgnoringCase(suggestedNames, className)) this.#classOptions.append(new Option(className));
    const verdict = includesIgnoringCase(this.#trainingClassNames, className) ? "id" : "ood";
    this.#submitVerdict(verdict, className, event);
  }
}
