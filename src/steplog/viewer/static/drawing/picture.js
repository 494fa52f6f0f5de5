// Turns the server's lines and means into the shapes of one chart.
//
// A band one bucket wide is too pale to see, so a spike also gets a firm stroke at its own x.
// Spikes are inside the y range unless they would flatten the curves. Then they run to the edge of
// the frame, where `marks.js` gives them an arrow and their value.

import { token } from "../widgets/theme.js";
import { band, extent, fitted, padded } from "./curves.js";

const FEW_POINTS = 60;

/** A run's line, or that of an abandoned attempt, as a curve. */
function ofTrace(trace) {
  const { x, low, high, provisional, last_step, shape } = trace.line;
  return {
    ...shape,
    source: trace,
    x,
    low: low.map((v, i) => Math.min(v, shape.y[i])),
    high: high.map((v, i) => Math.max(v, shape.y[i])),
    spikes: shape.spikes.map((spike) => ({ ...spike, run: trace.run })),
    hollow: provisional.map((mark) => [mark.x, last_step.findIndex((step) => step >= mark.step)]),
    strokes: { [trace.attempt === undefined ? "lines" : "dashed"]: shape.y },
  };
}

/** A group's mean as a curve. It is solid only where all of its runs have a value. */
function ofGroup(group) {
  const { x, y, spread, n, spikes, as_logged } = group.mean;
  const lacks = (i) => n[i] > 0 && n[i] < group.size;
  const where = (test) => y.map((v, i) => (test(i) ? v : NaN));
  const runs = new Map(group.members.map(({ run }) => [run.id, run]));
  return {
    source: group,
    x,
    y,
    as_logged,
    low: y.map((v, i) => v - spread[i]),
    high: y.map((v, i) => v + spread[i]),
    spikes: spikes.map((spike) => ({ ...spike, run: runs.get(spike.run) })),
    hollow: [],
    strokes: {
      lines: where((i) => !lacks(i)),
      dotted: where((i) => lacks(i - 1) || lacks(i) || lacks(i + 1)),
    },
  };
}

function xRange(curves, marks, { zoom, logX }) {
  const all = curves.flatMap(({ x, source }) => [x, source.line?.low_x, source.line?.high_x]);
  const whole = extent([marks, ...all.filter(Boolean)], (x) => !logX || x > 0);
  const [low, high] = zoom.length && (!logX || zoom[1] > 0) ? zoom : (whole ?? [1, 1]);
  if (!logX) return low < high ? [low, high] : [low - 1, high + 1];
  const least = low > 0 ? low : Math.min(whole?.[0] ?? high, high);
  return least < high ? [least, high] : [high / 2, high * 2];
}

/** `traces` are {run, color, line, attempt}, and `groups` are {members, size, color, mean}. */
export function picture(traces, groups, options) {
  const { bands, log, logX } = options;
  const layers = { bands: [], faint: [], dashed: [], dotted: [], lines: [], dots: [] };
  const peaks = [];
  const scale = { lines: [], calm: [], whole: [] }; // The first two are without the spikes.
  const usable = (value) => (Number.isFinite(value) && (!log || value > 0) ? value : NaN);
  const placed = (x) => (logX && x <= 0 ? NaN : x);
  const dot = (x, y, size, fill_color, line_color) =>
    Number.isFinite(placed(x) + usable(y)) &&
    layers.dots.push({ x, y, size, fill_color, line_color });
  const curves = [...groups.map(ofGroup), ...traces.map(ofTrace)];
  const [paper, pale] = [token("surface"), curves.length > 3 ? 0.15 : 0.2];

  for (const curve of [...curves].reverse()) {
    const { source, spikes } = curve;
    const { color } = source;
    const [xs, y] = [curve.x.map(placed), curve.y.map(usable)];
    const abandoned = source.attempt !== undefined;
    const stroke = (layer, xs, ys, line_alpha) =>
      ys.some(Number.isFinite) && layers[layer].push({ xs, ys, line_color: color, line_alpha });
    const spiked = new Set(spikes.map(({ index }) => index));
    const calm = (ys) => ({ xs, ys: ys.map((v, i) => (spiked.has(i) ? NaN : usable(v))) });

    for (const [layer, ys] of Object.entries(curve.strokes)) stroke(layer, xs, ys.map(usable), 1);
    const few = curve.as_logged && xs.length <= FEW_POINTS;
    y.forEach((value, i) => {
      // A point between two gaps has no line to show it.
      const alone = !(Number.isFinite(y[i - 1]) || Number.isFinite(y[i + 1]));
      if (few || alone) dot(xs[i], value, 3.5, abandoned ? paper : color, color);
    });
    for (const [x, i] of curve.hollow) dot(x, y[i], 7, paper, color);
    scale.lines.push(calm(y));
    scale.whole.push({ xs, ys: y });

    if (bands || source.mean) {
      // On a log scale, a band that reaches zero ends at the least value that can be drawn.
      const floor = log ? (extent([curve.low, y], (value) => value > 0)?.[0] ?? NaN) : -Infinity;
      const edges = [curve.low.map((v) => Math.max(v, floor)), curve.high.map(usable)];
      const paint = { fill_color: color, fill_alpha: abandoned ? 0.08 : pale };
      layers.bands.push(...band(xs, ...edges).map((shape) => ({ ...shape, ...paint })));
      scale.calm.push(...edges.map(calm));
      scale.whole.push(...edges.map((ys) => ({ xs, ys })));
    }
    for (const spike of spikes.filter(({ x }) => Number.isFinite(placed(x)))) {
      const { index: i } = spike;
      const foot = curve.as_logged && !source.mean ? (y[i - 1] ?? y[i + 1]) : y[i];
      peaks.push({ ...spike, source, color, foot, base: y[i] });
      if (bands) scale.whole.push({ xs: [spike.x], ys: [usable(spike.y)] });
    }
  }

  const marks = traces.flatMap(({ line }) => line.nonfinite.map((mark) => mark.x));
  const x = xRange(curves, marks, options);
  // The point beyond each end of a zoom carries the line out of the frame, but sets no scale.
  const within = (some) =>
    extent(some.map(({ xs, ys }) => ys.filter((_, i) => xs[i] >= x[0] && xs[i] <= x[1])));
  const whole = within(scale.whole) ?? extent(scale.whole.map(({ ys }) => ys));
  // A line of results, such as evaluations, gives up its outliers only when they are far out.
  const most = curves.every((curve) => curve.as_logged) ? 10 : 3;
  const calm = within([...scale.calm, ...scale.lines]);
  const y = padded(log ? whole : fitted(whole, calm, within(scale.lines), most), log);
  for (const peak of peaks) {
    peak.tip = Math.min(Math.max(peak.y, y[0]), y[1]);
    const line_alpha = peak.source.attempt === undefined ? 0.9 : 0.6;
    const ends = { xs: [peak.x, peak.x], ys: [peak.base, peak.tip] };
    layers.faint.push({ ...ends, line_color: peak.color, line_alpha });
  }
  return { x, y, layers, peaks, blank: whole === null };
}
