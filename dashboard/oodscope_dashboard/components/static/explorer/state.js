// The Explorer's state, and its representation in the URL's query string.

/**
 * @typedef {object} Selection The JSON form of the library's `Selection`. Every field is optional.
 * @property {Object<string, string[]>} [values] The accepted labels of each filtered column.
 * @property {[?number, ?number]} [scores] The score's bounds.
 * @property {{plot: object, vertices: number[][]}[]} [lassos] At most one for each plot.
 */

export const MAX_NEIGHBOR_COUNT = 100;

/** Each key is a query parameter, and the type of its default determines how it is parsed. */
export const DEFAULT_STATE = Object.freeze({
  select: {},
  passing: 95, // the percentage of ID images at or below the threshold
  prevalence: 1, // the percentage of OOD images for which the precision is given
  colour: "set",
  second: "", // the second detector's label
  beside: "", // the second plot: "percentiles", or "model:NAME"
  order: "",
  set: "", // with `image`, the image in the side panel
  image: -1,
  k: 10,
});

const NUMBER_RANGES = { passing: [0, 100], prevalence: [0, 100], image: [0, Infinity], k: [1, MAX_NEIGHBOR_COUNT] };

function isPlainObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Check the structure that the browser depends on. The server validates the contents. */
function isSelection(value) {
  if (!isPlainObject(value)) return false;
  const { values = {}, scores = [], lassos = [] } = value;
  const hasValues = isPlainObject(values) && Object.values(values).every(Array.isArray);
  const hasScores = Array.isArray(scores) && scores.every((bound) => bound === null || Number.isFinite(bound));
  const isLasso = (lasso) => isPlainObject(lasso?.plot) && Array.isArray(lasso.vertices);
  return hasValues && hasScores && Array.isArray(lassos) && lassos.every(isLasso);
}

/** Return the value that `text` represents for the parameter `name`, or undefined if it is invalid. */
function parseParameter(name, text) {
  if (typeof DEFAULT_STATE[name] === "string") return text;
  let value;
  try {
    value = JSON.parse(text);
  } catch {
    return undefined;
  }
  if (name === "select") return isSelection(value) ? value : undefined;
  const [minimum, maximum] = NUMBER_RANGES[name];
  return Number.isFinite(value) && value >= minimum && value <= maximum ? value : undefined;
}

/** Return the `state` in the URL, and an `error` message if a parameter is invalid. */
export function readState() {
  const query = new URLSearchParams(location.search);
  const state = { ...DEFAULT_STATE };
  let error = "";
  for (const name of Object.keys(DEFAULT_STATE).filter((key) => query.has(key))) {
    const value = parseParameter(name, query.get(name));
    if (value === undefined) {
      error = `The URL parameter "${name}" has the invalid value "${query.get(name)}".`;
    } else {
      state[name] = value;
    }
  }
  return { state, error };
}

function formatParameter(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** Write `state` to the URL, keeping the page's other parameters. `method` is "pushState" or "replaceState". */
export function writeState(state, method) {
  const query = new URLSearchParams(location.search);
  const previousQuery = query.toString();
  for (const [name, value] of Object.entries(state)) {
    const text = formatParameter(value);
    if (text === formatParameter(DEFAULT_STATE[name])) {
      query.delete(name);
    } else {
      query.set(name, text);
    }
  }
  if (query.toString() === previousQuery) return;
  history[method]({}, "", query.size > 0 ? `${location.pathname}?${query}` : location.pathname);
}
