// Numbers as people read them.

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  return seconds < 0.9995 ? `${digits.format(1000 * seconds)} ms` : `${digits.format(seconds)} s`;
}

export function bytes(number) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = units.findLastIndex((_, index) => !index || number >= 0.9995 * 1000 ** index);
  return `${digits.format(number / 1000 ** power)} ${units[power]}`;
}

/** A rounded duration, for ages. */
export function period(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}
