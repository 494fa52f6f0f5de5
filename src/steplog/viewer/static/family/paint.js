// Paints a family's heat map. Cells that fall on one pixel leave it to the one with the most heed.

import { theme } from "../widgets/theme.js";

const LEAST_WIDTH = 2; // Of a cell, in pixels.
export const RELATIVE = [1 / 100, 100];

// From the lowest value to the highest. No ramp comes near the colour of a NaN.
const RAMPS = {
  light: {
    relative: ["#16418f", "#7fabe6", "#f3f4f6", "#f2905e", "#a80f1c"],
    absolute: ["#fffbe0", "#a9dcb4", "#3fb0c4", "#2459a8", "#0a1748"],
  },
  dark: {
    relative: ["#9cc4ff", "#3563ad", "#222733", "#c8482c", "#ffd166"],
    absolute: ["#171c33", "#2c4f88", "#21918c", "#6ccd5a", "#fde725"],
  },
};
const NONFINITE = "#f014e6";

const channels = (color) => [1, 3, 5].map((at) => Number.parseInt(color.slice(at, at + 2), 16));

export const ramp = (relative) => RAMPS[theme()][relative ? "relative" : "absolute"];

/** Gives a function from a size to [red, green, blue], on a log scale from `low` to `high`. */
function colors(relative, [low, high]) {
  const stops = ramp(relative).map(channels);
  const table = Array.from({ length: 256 }, (_, i) => {
    const at = (i / 255) * (stops.length - 1);
    const [from, to] = [stops[Math.floor(at)], stops[Math.ceil(at)]];
    return from.map((value, j) => value + (to[j] - value) * (at % 1));
  });
  const span = Math.log(high / low) || 1;
  return (size) => table[Math.round(255 * Math.min(Math.max(Math.log(size / low) / span, 0), 1))];
}

/** For each column, the first pixel and the one past its last. It reaches halfway to the next. */
export function columnPixels(xs, plot) {
  const { left, right } = plot.frame;
  const at = xs.map((x) => plot.pixelX(x) - left);
  return at.map((middle, i) => {
    const [before, after] = [at[i - 1], at[i + 1]].map((other) => (other - middle) / 2);
    const ends = [before || -after || -middle, after || -before || middle].map((to) => middle + to);
    const first = Math.round(Math.min(...ends, middle - LEAST_WIDTH / 2));
    const stop = Math.max(Math.round(Math.max(...ends)), first + LEAST_WIDTH);
    return [Math.max(first, 0), Math.min(stop, Math.round(right - left))];
  });
}

/** Gives, for each band and pixel, the index of the cell that it shows, or -1. */
export function paintHeat(canvas, plot, { x, heat }, relative) {
  const { left, right, top, bottom } = plot.frame;
  const [width, bands] = [Math.round(right - left), heat.heed.length / x.length || 0];
  const cells = new Int32Array(Math.max(width, 0) * bands).fill(-1);
  canvas.hidden = !cells.length;
  if (!cells.length) return cells;
  const spans = columnPixels(x, plot);
  for (let cell = 0; cell < heat.heed.length; cell++) {
    const [[first, stop], line] = [spans[cell % x.length], Math.floor(cell / x.length) * width];
    for (let i = line + first; i < line + stop; i++)
      if (heat.heed[cell] > (heat.heed[cells[i]] ?? -Infinity)) cells[i] = cell;
  }
  const [color, nonfinite] = [
    colors(relative, relative ? RELATIVE : heat.scale),
    channels(NONFINITE),
  ];
  const image = new ImageData(width, bands);
  cells.forEach((cell, i) => {
    if (cell < 0) return;
    const size = Math.abs((relative ? heat.ratios : heat.values)[cell]);
    image.data.set(heat.heed[cell] === Infinity ? nonfinite : color(size), 4 * i);
    image.data[4 * i + 3] = 255;
  });
  Object.assign(canvas, { width, height: bands }).getContext("2d").putImageData(image, 0, 0);
  const box = { left, top, width, height: bottom - top };
  for (const side in box) canvas.style[side] = `${box[side]}px`;
  return cells;
}
