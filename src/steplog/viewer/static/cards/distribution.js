// Histograms over time: a heat map for one run, or the quantiles of all shown runs.

import { stamp } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { band, extent, nearest, padded } from "../drawing/curves.js";
import { badges, tips } from "../drawing/marks.js";
import { table } from "../drawing/readout.js";
import { choice } from "../widgets/controls.js";
import { fill, h, setOptions, swatch } from "../widgets/dom.js";
import { count, short } from "../widgets/format.js";
import { theme } from "../widgets/theme.js";
import { stepZoom } from "./card.js";
import { PlotCard, zoomTo } from "./plot-card.js";

const MOST_FLAGS = 4;
const SNAP_PIXELS = 10;

/** Where each column lies: in the middle of its steps. */
const middles = ({ first_steps, steps }) => steps.map((last, i) => (first_steps[i] + last) / 2);

function cells({ first_steps, steps, edges, counts, below, above }, fill_color) {
  const between = (i) =>
    ((steps[i - 1] ?? first_steps[i] - 1) + (first_steps[i] ?? steps[i - 1] + 1)) / 2;
  return counts.flatMap((all, i) => {
    // An outlier has an arrow, and no cell at a value that it does not have.
    const bins = all.map((n, j) => n - (j ? 0 : below[i]) - (j < all.length - 1 ? 0 : above[i]));
    const most = Math.max(...bins);
    const [left, right] = [between(i), between(i + 1)];
    // The root keeps a thin tail visible beside the mode.
    return bins.flatMap((n, j) => {
      const fill_alpha = 0.08 + 0.66 * Math.sqrt(n / most);
      const cell = { left, right, bottom: edges[j], top: edges[j + 1], fill_color, fill_alpha };
      return n > 1e-9 ? cell : [];
    });
  });
}

/** What a column holds that its colours cannot show: {kind, x, y, text}, each at its own step. */
function oddities(data, i) {
  const outlier = (kind, key) => {
    const [x, y] = [data[`${key}_steps`][i], Number(data[key][i])];
    return { kind, x, y, text: `${short(y)} at step ${count(x)}` };
  };
  const [n, first] = [data.nonfinite[i], data.nonfinite_steps[i]];
  const since = data.first_steps[i] < data.steps[i] ? "first at" : "at";
  return [
    n > 0 && {
      kind: "nonfinite",
      x: first,
      text: `${count(n)} not finite, ${since} step ${count(first)}`,
    },
    data.above[i] > 0 && outlier("high", "max"),
    data.below[i] > 0 && outlier("low", "min"),
  ].filter(Boolean);
}

export class Distribution extends PlotCard {
  constructor(name) {
    super(name);
    // The choice of a run is shared with the other distributions.
    this.choice = choice("of", {}, { class: "quiet", "aria-label": "Run" });
    this.tools.prepend(this.choice);
    this.traces = [];
  }

  release() {
    super.release();
    Object.assign(this, { traces: [], drawnKey: null });
  }

  zoom(low, high) {
    if (state.x !== "step") update({ x: "step", zoom: [] });
    zoomTo(low, high);
  }

  async load(signal) {
    const one = this.entries.find(({ run }) => run.id === state.of);
    const entries = one ? [one] : this.entries;
    const runs = this.entries.map(({ run }) => [run.id, run.short.brief]);
    setOptions(this.choice, [["", "All runs"], ...runs], one ? state.of : "");
    this.choice.hidden = this.entries.length < 2;
    const zoom = stepZoom();
    const looks = entries.map(({ run, color }) => [run.id, run.short.brief, stamp(run), color]);
    const key = JSON.stringify([zoom, theme(), looks]);
    if (key === this.drawnKey) return;

    const loaded = await this.loadEach(entries, "histograms", { points: 80, bins: 48 }, signal);
    const traces = loaded.traces.filter(({ data }) => data.steps.length);

    const layers = {
      cells: traces.length === 1 ? cells(traces[0].data, traces[0].color) : [],
      bands: [],
      lines: [],
      dots: [],
    };
    for (const { data, color } of traces) {
      const inGrid = (y) => Math.min(Math.max(y, data.edges[0]), data.edges.at(-1));
      const q = (level) => data.quantiles[level].map((y) => inGrid(Number(y)));
      const [xs, ys] = [middles(data), q("0.5")];
      const paint = { fill_color: color, line_color: color };
      layers.lines.push({ xs, ys, ...paint, line_alpha: 1 });
      if (xs.length === 1) layers.dots.push({ x: xs[0], y: ys[0], size: 5, ...paint });
      if (traces.length === 1) continue;
      const shapes = [...band(xs, q("0.05"), q("0.95")), ...band(xs, q("0.25"), q("0.75"))];
      layers.bands.push(...shapes.map((shape) => ({ ...shape, ...paint, fill_alpha: 0.12 })));
    }
    const steps = extent(traces.flatMap(({ data }) => [data.first_steps, data.steps])) ?? [0, 1];
    const x = zoom.length ? zoom : steps[0] < steps[1] ? steps : [steps[0] - 1, steps[0] + 1];
    const y = extent(
      traces.length === 1
        ? [traces[0].data.edges]
        : [...layers.bands, ...layers.lines].map((shape) => shape.ys),
    );
    this.yRange = padded(y);
    await this.draw({ log: false, xKind: "step" }, { x, y: this.yRange, layers }, signal);
    Object.assign(this, { traces, drawnKey: key });
    this.painted();
    const { faults } = loaded;
    this.say(faults || (traces.length ? "" : "No histograms in this range"), Boolean(faults));
  }

  painted() {
    const odd = this.traces.flatMap(({ data, color }) =>
      data.steps.flatMap((_, i) => oddities(data, i).map((one) => ({ ...one, color }))),
    );
    const peaks = odd
      .filter(({ kind }) => kind !== "nonfinite")
      .map((one) => ({ ...one, side: one.kind, tip: this.yRange[+(one.kind === "high")] }));
    if (this.plot) fill(this.marks, badges(odd, this.plot), tips(peaks, this.plot));
    super.painted();
  }

  stops() {
    return this.traces.flatMap(({ data }) => middles(data));
  }

  /** The column at `x`, or that of an arrow or a cross beside the pointer. */
  column(data, x, pixelY) {
    const { pixelX, frame } = this.plot;
    const isBeside = (odd) =>
      Math.abs(pixelX(odd.x) - pixelX(x)) <= SNAP_PIXELS &&
      (odd.kind === "low" ? frame.bottom - pixelY : pixelY - frame.top) <= 3 * SNAP_PIXELS;
    const xs = middles(data);
    const marked = xs.map((at, i) =>
      pixelY != null && oddities(data, i).some(isBeside) ? at : NaN,
    );
    return nearest(marked.some(Number.isFinite) ? marked : xs, x);
  }

  describe(x, pixelY) {
    const rows = this.traces.map(({ run, color, data }) => {
      const xs = middles(data);
      const i = this.column(data, x, pixelY);
      const [first, last] = [data.first_steps[i], data.steps[i]];
      const text = (column) => short(Number(column[i]));
      return {
        run,
        color,
        x: xs[i],
        last,
        odd: oddities(data, i),
        y: Number(data.quantiles["0.5"][i]),
        step: first < last ? `${count(first)}–${count(last)}` : count(last),
        min: text(data.min),
        low: text(data.quantiles["0.05"]),
        median: text(data.quantiles["0.5"]),
        high: text(data.quantiles["0.95"]),
        max: text(data.max),
      };
    });
    if (!rows.length) return null;
    const chosen = rows.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a));
    const columns = [
      ["min", "min"],
      ["low", "5%"],
      ["median", "median"],
      ["high", "95%"],
      ["max", "max"],
      ["step", "step"],
    ];
    const flags = rows.flatMap(({ run, color, odd }) =>
      odd.map(({ text }) => h("p.flag", swatch(color), h("span", `${run.short.brief}: ${text}`))),
    );
    const content = [table(columns, rows), flags.slice(0, MOST_FLAGS)];
    const step = chosen.odd[0]?.x ?? chosen.last;
    return { x: chosen.x, step, run: chosen.run, points: rows, content };
  }
}
