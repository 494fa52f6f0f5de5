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
