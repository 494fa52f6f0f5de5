// Turns runs' buckets into the shapes of one chart.
//
// A band one bucket wide is too pale to see, so an extreme that stands out also gets a firm stroke
// at its own x. Such spikes are inside the y range unless they would flatten the curves. Then they
// run to the edge of the frame, where `marks.js` gives them an arrow and their value.

import { token } from "../widgets/theme.js";
import { band, combine, extent, fitted, padded, smooth, spikes } from "./curves.js";

const FEW_POINTS = 60;

/** `traces` are {run, group, color, line}; `hidden` are {color, x, y}. */
export function picture(traces, hidden, { amount, bands, log, zoom }) {
  const layers = { bands: [], faint: [], dashed: [], lines: [], dots: [] };
  const [groups, peaks, calm] = [new Map(), [], []]; // `calm` is all that is drawn but the spikes.
  const paper = token("surface");
  const usable = (value) => (Number.isFinite(value) && (!log || value > 0) ? value : NaN);
  const stroke = (layer, xs, ys, line_color, line_alpha) =>
    layers[layer].push({ xs, ys: ys.map(usable), line_color, line_alpha });
  const area = (x, low, high, fill_color, fill_alpha) => {
    // On a log scale, a band that reaches zero ends at the least value that can be drawn.
    const floor = log ? (extent([low, high], (value) => value > 0)?.[0] ?? NaN) : -Infinity;
    for (const shape of band(
      x,
      low.map((v) => Math.max(v, floor)),
      high.map(usable),
    ))
      layers.bands.push({ ...shape, fill_color, fill_alpha });
  };
  const dot = (x, y, size, fill_color, line_color) =>
    Number.isFinite(x + usable(y)) && layers.dots.push({ x, y, size, fill_color, line_color });
  const curve = (x, y, color, few) => {
    stroke("lines", x, y, color, 1);
    // A point between two gaps has no line to show it.
    y.forEach(
      (value, i) =>
        (few || !(Number.isFinite(y[i - 1]) || Number.isFinite(y[i + 1]))) &&
        dot(x[i], value, 3.5, color, color),
    );
  };

  for (const trace of [...traces].reverse()) {
    const { line, color, group } = trace;
    const y = smooth(line.value, amount);
    if (group) groups.set(group, [...(groups.get(group) ?? []), { ...trace, x: line.x, y }]);
    else curve(line.x, y, color, line.exact && line.x.length <= FEW_POINTS);
    for (const mark of line.provisional)
      dot(mark.x, y[line.last_step.findIndex((step) => step >= mark.step)], 7, paper, color);
    if (!bands) continue;
    const edges = {
      low: line.low.map((v, i) => Math.min(v, y[i])),
      high: line.high.map((v, i) => Math.max(v, y[i])),
    };
    if (!group) area(line.x, edges.low, edges.high, color, traces.length > 3 ? 0.15 : 0.2);
    for (const [i, side] of spikes(line.low, line.high, y)) {
      const x = line[`${side}_x`][i];
      stroke("faint", [x, x], [y[i], line[side][i]], color, 0.9);
      peaks.push({ trace, index: i, side, x, y: line[side][i], step: line[`${side}_step`][i] });
      edges[side][i] = y[i];
    }
    if (!group)
      calm.push(
        { xs: line.x, ys: edges.low.map(usable) },
        { xs: line.x, ys: edges.high.map(usable) },
      );
  }

  const means = [...groups.values()]
    .reverse()
    .map((members) => ({ members, color: members[0].color, ...combine(members) }));
  for (const { x, mean, deviation, color } of means) {
    const edges = [-1, 1].map((sign) => mean.map((v, i) => v + sign * deviation[i]));
    area(x, ...edges, color, 0.2);
    calm.push(...edges.map((ys) => ({ xs: x, ys: ys.map(usable) })));
    curve(x, mean, color, x.length <= FEW_POINTS);
  }
  for (const { x, y, color } of hidden) stroke("dashed", x, y, color, 0.8);

  const shapes = [...layers.bands, ...layers.faint, ...layers.dashed, ...layers.lines];
  const marks = traces.flatMap(({ line }) => line.nonfinite.map((mark) => mark.x));
  let x = zoom.length
    ? zoom
    : extent([
        marks,
        ...shapes.map((shape) => shape.xs),
        ...traces.flatMap(({ line }) => [line.low_x, line.high_x]),
      ]);
  if (!x || x[0] === x[1]) x = x ? [x[0] - 1, x[0] + 1] : [0, 1];
  // The point beyond each end of a zoom carries the line out of the frame, but sets no scale.
  const within = (some) =>
    extent(some.map(({ xs, ys }) => ys.filter((_, i) => xs[i] >= x[0] && xs[i] <= x[1])));
  const whole = within(shapes) ?? extent(shapes.map((shape) => shape.ys));
  const y = padded(
    log
      ? whole
      : fitted(whole, within([...calm, ...layers.dashed, ...layers.lines]), within(layers.lines)),
    log,
  );
  for (const peak of peaks) peak.tip = log ? peak.y : Math.min(Math.max(peak.y, y[0]), y[1]);
  return { x, y, layers, means, peaks, blank: whole === null };
}
