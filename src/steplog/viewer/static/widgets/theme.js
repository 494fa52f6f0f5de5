// Light or dark, and the colours of runs in each.

import { onState, state, update } from "../data/state.js";

const PALETTES = {
  light: [
    "#2f6fde",
    "#e8710a",
    "#12966b",
    "#d6368b",
    "#7c52d9",
    "#0e9fbd",
    "#b08c00",
    "#d13b3b",
    "#659a14",
    "#96592f",
  ],
  dark: [
    "#6aa1ff",
    "#ff9f4a",
    "#3ecf9b",
    "#f772b5",
    "#ae8ffa",
    "#45cbe6",
    "#e6c73e",
    "#ff7070",
    "#a0d648",
    "#d4a276",
  ],
};
export const COLORS = PALETTES.light.length;

// The first five colours are far apart. Each of the others is easily taken for these earlier ones.
const ALIKE = { 5: [0, 2], 6: [1], 7: [1, 3], 8: [2, 6], 9: [1, 6, 7] };

/** From `wanted` on, the first slot that looks like none of the `taken`, else the first free. */
export function freeSlot(wanted, taken) {
  const slots = PALETTES.light.map((_, i) => (wanted + i) % COLORS);
  const free = slots.filter((slot) => !taken.includes(slot));
  const alike = (a, b) => ALIKE[Math.max(a, b)]?.includes(Math.min(a, b));
  return free.find((slot) => !taken.some((other) => alike(slot, other))) ?? free[0];
}

const system = matchMedia("(prefers-color-scheme: dark)");

export const theme = () =>
  Object.hasOwn(PALETTES, state.theme) ? state.theme : system.matches ? "dark" : "light";

export const color = (slot) => PALETTES[theme()][slot % COLORS];

export const token = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export const switchTheme = () => update({ theme: theme() === "dark" ? "light" : "dark" });

export const onSystemTheme = (listener) => system.addEventListener("change", listener);

const apply = () => (document.documentElement.dataset.theme = theme());
apply();
onState(apply);
onSystemTheme(apply);
