// Turns runs' buckets into the shapes of one chart.
//
// A bucket's extremes are always inside the y range while the band is on. A band one bucket wide
// is too pale to see, so an extreme that stands out also gets a firm stroke at its own x.

import { band, combine, extent, padded, smooth, spikes } from "./curves.js";
import { token } from "./theme.js";

const FEW_POINTS = 60;

/** `traces` are {run, group, color, line}; `hidden` are {color, x, y}. */
export function picture(traces, hidden, { amount, bands, log, zoom }) {
  const layers = { bands: [], faint: [], dashed: [], lines: [], dots: [] };
  const [groups, peaks] = [new Map(), []];
  const paper = token("surface");
  const usable = (value) => (Number.isFinite(value) && (!log || value > 0) ? value : NaN);
  const stroke = (layer, xs, ys, line_color, line_alpha) => layers[layer].push({ xs, ys: ys.map(usable), line_color, line_alpha });
  const area = (x, low, high, fill_color, fill_alpha) => {
    // On a log scale, a band that reaches zero ends at the least value that can be drawn.
    const floor = log ? (extent([low, high], (value) => value > 0)?.[0] ?? NaN) : -Infinity;
    for (const shape of band(x, low.map((v) => Math.max(v, floor)), high.map(usable))) layers.bands.push({ ...shape, fill_color, fill_alpha });
  };
  const dot = (x, y, size, fill_color, line_color) => Number.isFinite(x + usable(y)) && layers.dots.push({ x, y, size, fill_color, line_color });
  const curve = (x, y, color, few) => {
    stroke("lines", x, y, color, 1);
    // A point between two gaps has no line to show it.
    y.forEach((value, i) => (few || !(Number.isFinite(y[i - 1]) || Number.isFinite(y[i + 1]))) && dot(x[i], value, 3.5, color, color));
  };

  for (const trace of [...traces].reverse()) {
    const { line, color, group } = trace;
    const y = smooth(line.value, amount);
    if (group) groups.set(group, [...(groups.get(group) ?? []), { ...trace, x: line.x, y }]);
    else curve(line.x, y, color, line.exact && line.x.length <= FEW_POINTS);
    for (const mark of line.provisional) dot(mark.x, y[line.last_step.findIndex((step) => step >= mark.step)], 7, paper, color);
    if (!bands) continue;
    if (!group) {
      area(line.x, line.low.map((v, i) => Math.min(v, y[i])), line.high.map((v, i) => Math.max(v, y[i])), color, traces.length > 3 ? 0.15 : 0.2);
    }
    for (const [i, side] of spikes(line.low, line.high, y)) {
      const x = line[`${side}_x`][i];
      stroke("faint", [x, x], [y[i], line[side][i]], color, 0.9);
      peaks.push({ trace, index: i, x, y: line[side][i], step: line[`${side}_step`][i] });
    }
  }

  const means = [...groups].reverse().map(([label, members]) => ({ label, members, color: members[0].color, ...combine(members) }));
  for (const { x, mean, deviation, color } of means) {
    area(x, mean.map((v, i) => v - deviation[i]), mean.map((v, i) => v + deviation[i]), color, 0.2);
    curve(x, mean, color, x.length <= FEW_POINTS);
  }
  for (const { x, y, color } of hidden) stroke("dashed", x, y, color, 0.8);

  const shapes = [...layers.bands, ...layers.faint, ...layers.dashed, ...layers.lines];
  const marks = traces.flatMap(({ line }) => line.nonfinite.map((mark) => mark.x));
  let x = zoom.length ? zoom : extent([marks, ...shapes.map((shape) => shape.xs), ...traces.flatMap(({ line }) => [line.low_x, line.high_x])]);
  if (!x || x[0] === x[1]) x = x ? [x[0] - 1, x[0] + 1] : [0, 1];
  // The point beyond each end of a zoom carries the line out of the frame, but sets no scale.
  const within = shapes.map(({ xs, ys }) => ys.filter((_, i) => xs[i] >= x[0] && xs[i] <= x[1]));
  const y = extent(within) ?? extent(shapes.map((shape) => shape.ys));
  return { x, y: padded(y, log), layers, means, peaks, blank: y === null };
}
