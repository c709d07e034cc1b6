// Pure functions on a `Selection` (see state.js). Each returns a new selection without empty fields.

function removeEmptyFields({ values = {}, scores, lassos = [] }) {
  const selection = {};
  const valueEntries = Object.entries(values).filter(([, labels]) => labels.length > 0);
  if (valueEntries.length > 0) selection.values = Object.fromEntries(valueEntries);
  if (scores?.some((bound) => bound !== null)) selection.scores = scores;
  if (lassos.length > 0) selection.lassos = lassos;
  return selection;
}

export function isEmptySelection(selection) {
  return Object.keys(removeEmptyFields(selection)).length === 0;
}

export function isSamePlot(first, second) {
  return ["model", "seed", "first", "second"].every((key) => first[key] === second[key]);
}

/** Return the accepted labels of `columnName`, which are none if it is not filtered. */
export function getLabels(selection, columnName) {
  const { values = {} } = selection;
  return Object.hasOwn(values, columnName) ? values[columnName] : [];
}

export function setLabels(selection, columnName, labels) {
  return removeEmptyFields({ ...selection, values: { ...selection.values, [columnName]: labels } });
}

/** Make `label` the column's only accepted label, or add it if `isAdditive`. An accepted label is removed instead. */
export function toggleLabel(selection, columnName, label, isAdditive) {
  const labels = getLabels(selection, columnName);
  const otherLabels = labels.filter((otherLabel) => otherLabel !== label);
  const isAccepted = otherLabels.length < labels.length;
  if (isAccepted && (isAdditive || otherLabels.length === 0)) return setLabels(selection, columnName, otherLabels);
  return setLabels(selection, columnName, isAdditive ? [...labels, label] : [label]);
}

/** Set the score's bounds, or remove them if `scores` is null. */
export function setScores(selection, scores) {
  return removeEmptyFields({ ...selection, scores });
}

/** Set the lasso in `plot`, or remove it if `vertices` is null. */
export function setLasso(selection, plot, vertices) {
  const otherLassos = (selection.lassos ?? []).filter((lasso) => !isSamePlot(lasso.plot, plot));
  return removeEmptyFields({ ...selection, lassos: vertices ? [...otherLassos, { plot, vertices }] : otherLassos });
}

/** Remove the conditions whose meaning depends on the model. A UMAP lasso names its own model, and so remains. */
export function removeModelConditions(selection) {
  const lassos = selection.lassos?.filter((lasso) => "model" in lasso.plot);
  const values = { ...selection.values, prediction: [], "@nearest-class": [] };
  return removeEmptyFields({ values, lassos });
}
