// Formats numbers for display.

export const NO_VALUE = "–";

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const TWO_SIGNIFICANT_DIGITS_FORMAT = new Intl.NumberFormat("en", {
  minimumSignificantDigits: 2,
  maximumSignificantDigits: 2,
});

// One decimal place, or none if `value` rounds to 100 or more.
export function formatNumber(value) {
  return value >= 99.95 ? INTEGER_FORMAT.format(value) : value.toFixed(1);
}

export function formatPercent(fraction) {
  return fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`;
}

export function formatUsd(usd) {
  if (usd >= 10) return `$${formatNumber(usd)}`;
  if (usd >= 1) return `$${usd.toFixed(2)}`;
  return `$${TWO_SIGNIFICANT_DIGITS_FORMAT.format(usd)}`;
}

export function formatDuration(ms) {
  return ms >= 999.5 ? `${formatNumber(ms / 1e3)} s` : `${formatNumber(ms)} ms`;
}

// For example, "1 user" or "64 users".
export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
