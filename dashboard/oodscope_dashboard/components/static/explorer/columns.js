// Display names of the table's columns and values, and the formatting of its numbers.

export const OUTCOME_COLUMN = "@outcome";
export const PERCENTILE_COLUMN = "@percentile";
export const PURITY_COLUMN = "@purity";
export const AGREEMENT_COLUMN = "@agreement";

const COLUMN_TITLES = new Map([
  ["set", "Set"],
  ["label", "Class"],
  ["prediction", "Predicted class"],
  ["verdict", "Verdict"],
  ["@nearest-class", "Nearest training class"],
  [PERCENTILE_COLUMN, "Score percentile"],
  [PURITY_COLUMN, "Neighbour purity"],
  [AGREEMENT_COLUMN, "Detector disagreement"],
]);
const SCORE_SIGNIFICANT_DIGITS = 4;

/** Names the detectors, columns and values of one page `data` and `state`. */
export class Names {
  #data;

  constructor(data, state) {
    this.#data = data;
    this.secondLabel = state.second || data.defaultSecondDetector;
    this.detector = this.formatDetector(data.source.detector);
    this.secondDetector = this.formatDetector(this.secondLabel);
    this.targetSet = data.hasOodLabels ? "OOD" : "audit";
  }

  formatDetector(label) {
    return Object.hasOwn(this.#data.detectorTitles, label) ? this.#data.detectorTitles[label] : label;
  }

  formatColumn(columnName) {
    if (columnName === OUTCOME_COLUMN) return this.#data.hasOodLabels ? "Error at threshold" : "Side of threshold";
    return COLUMN_TITLES.get(columnName) ?? columnName;
  }

  formatValue(columnName, label) {
    if (columnName !== AGREEMENT_COLUMN) return label;
    const subjects = { "only first": `only ${this.detector}`, "only second": `only ${this.secondDetector}` };
    return label === "both" ? "both flag" : `${subjects[label] ?? label} flags`;
  }
}

/** Return the numbers of ID images below and above the threshold, and of target images below and above it. */
export function getOutcomeCounts(summary) {
  const { counts } = summary.columns.find(({ name }) => name === OUTCOME_COLUMN);
  return counts.map(sumNumbers);
}

export function sumNumbers(numbers) {
  return numbers.reduce((sum, number) => sum + number, 0);
}

export function formatPercent(fraction, digitCount = 0) {
  return `${(100 * fraction).toFixed(digitCount)}%`;
}

export function formatScore(score) {
  return String(Number(score.toPrecision(SCORE_SIGNIFICANT_DIGITS)));
}

/** Round `value` to the largest power of ten below `resolution`, which keeps URLs short. */
export function roundToResolution(value, resolution) {
  const exponent = Math.floor(Math.log10(resolution));
  return Number(`${Math.round(value / 10 ** exponent)}e${exponent}`);
}
