// Numbers, durations and config values as text.

const special = (value) => (Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞");
const tidy = (text) => text.replace(/\.?0*e\+?/, "e");

export const count = (value) => value.toLocaleString("en-US");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const stepRange = (first, last) =>
  first < last ? `${count(first)}–${count(last)}` : count(last);

/** Every digit that is stored. */
export function exact(value) {
  if (!Number.isFinite(value)) return special(value);
  return Number.isSafeInteger(value) ? count(value) : String(value);
}

export function short(value, digits = 4) {
  if (!Number.isFinite(value)) return special(value);
  const size = Math.abs(value);
  if (size >= 1e9 || (size < 1e-3 && size > 0)) return tidy(value.toExponential(digits - 1));
  return size >= 10 ** (digits - 1)
    ? count(Math.round(value))
    : (+value.toPrecision(digits)).toLocaleString("en-US", { maximumFractionDigits: 12 });
}

/** Labels for an axis: as short as can be, while neighbours still differ. */
export function tickLabels(ticks) {
  const largest = Math.max(...ticks.map(Math.abs));
  return ticks.map((tick, i) => {
    const size = Math.abs(tick);
    const gap = Math.abs((ticks[i + 1] ?? ticks[i - 1] ?? 0) - tick) || size;
    if (size < gap * 1e-12 && ticks[0] <= 0) return "0";
    if (size === 0) return "0";
    if (size >= 1e15 || size < (largest < 1e-3 ? 1e-3 : 1e-4))
      return tidy((+tick.toPrecision(12)).toExponential().replace(/^(-?\d)e/, "$1.e"));
    const [unit, suffix] = [
      [1e12, "T"],
      [1e9, "B"],
      [1e6, "M"],
      [1e3, "k"],
    ].find(([u]) => size >= u) ?? [1, ""];
    if (suffix && gap >= unit / 100) return +(tick / unit).toPrecision(12) + suffix;
    return (+tick.toPrecision(13)).toLocaleString("en-US", { maximumFractionDigits: 16 });
  });
}

export function duration(seconds) {
  if (seconds < 0) return `−${duration(-seconds)}`;
  if (seconds < 60) return `${+seconds.toFixed(3)}s`;
  const whole = Math.round(seconds);
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  return parts
    .filter(([n]) => n >= 1)
    .map(([n, unit]) => Math.floor(n) + unit)
    .join(" ");
}

export function ago(time) {
  const seconds = Math.max(0, Date.now() / 1000 - time);
  const unit = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([size]) => seconds >= size);
  return unit ? `${Math.floor(seconds / unit[0])} ${unit[1]} ago` : "just now";
}

export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");

export const date = (time) => new Date(time * 1000).toLocaleString("sv-SE");
