// Number formatting.

/** Format `number` with thousands separators. */
export function formatNumber(number) {
  return number.toLocaleString("en");
}

/** Format `count` followed by `noun` in the singular or plural, such as "1,200 images". */
export function formatCount(count, noun) {
  const suffix = count === 1 ? "" : "s";
  return `${formatNumber(count)} ${noun}${suffix}`;
}
