// Display text for verdicts.

/** The display name of each verdict value. */
export const VERDICT_NAMES = { ood: "OOD", id: "ID", unsure: "Unsure" };

/** Format a verdict record as "OOD" or "OOD: class name". Returns "" if `record` is null. */
export function formatVerdict(record) {
  if (!record) return "";
  const verdictName = VERDICT_NAMES[record.verdict];
  return record.label ? `${verdictName}: ${record.label}` : verdictName;
}

/** Format a verdict record with its note, as "Verdict: OOD. Note: blurred", or as "Verdict: none" if it is null. */
export function formatVerdictWithNote(record) {
  if (!record) return "Verdict: none";
  const noteText = record.note ? `. Note: ${record.note}` : "";
  return `Verdict: ${formatVerdict(record)}${noteText}`;
}
