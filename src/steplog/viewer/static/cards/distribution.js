// Histograms over time: a heat map for one run, or the quantiles of all shown runs.

import { stamp } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { band, extent, nearest, padded } from "../drawing/curves.js";
import { badges } from "../drawing/marks.js";
import { table } from "../drawing/readout.js";
import { choice } from "../widgets/controls.js";
import { fill, setOptions } from "../widgets/dom.js";
import { count, short } from "../widgets/format.js";
import { theme } from "../widgets/theme.js";
import { stepZoom } from "./card.js";
import { PlotCard, zoomTo } from "./plot-card.js";

function cells({ steps, edges, counts }, fill_color) {
  const middle = (i, j) =>
    steps[j] === undefined ? steps[i] + (j - i) * 0.5 : (steps[i] + steps[j]) / 2;
  return counts.flatMap((bins, i) => {
    const most = Math.max(...bins);
    const [left, right] = [middle(i, i - 1), middle(i, i + 1)];
    // The root keeps a thin tail visible beside the mode.
    return bins.flatMap((n, j) => {
      const fill_alpha = 0.04 + 0.7 * Math.sqrt(n / most);
      const cell = { left, right, bottom: edges[j], top: edges[j + 1], fill_color, fill_alpha };
      return n > 0 ? cell : [];
    });
  });
}

export class Distribution extends PlotCard {
  constructor(name) {
    super(name);
    // The choice of a run is shared with the other distributions, and with the logs.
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
      const q = (level) => data.quantiles[level].map(Number);
      const [xs, ys] = [data.steps, q("0.5")];
      const paint = { fill_color: color, line_color: color };
      layers.lines.push({ xs, ys, ...paint, line_alpha: 1 });
      if (xs.length === 1) layers.dots.push({ x: xs[0], y: ys[0], size: 5, ...paint });
      if (traces.length === 1) continue;
      const shapes = [...band(xs, q("0.05"), q("0.95")), ...band(xs, q("0.25"), q("0.75"))];
      layers.bands.push(...shapes.map((shape) => ({ ...shape, ...paint, fill_alpha: 0.12 })));
    }
    const steps = extent(traces.map(({ data }) => data.steps)) ?? [0, 1];
    const x = zoom.length ? zoom : steps[0] < steps[1] ? steps : [steps[0] - 1, steps[0] + 1];
    const y = extent(
      traces.length === 1
        ? [traces[0].data.edges]
        : [...layers.bands, ...layers.lines].map((shape) => shape.ys),
    );
    await this.draw({ log: false, xKind: "step" }, { x, y: padded(y), layers }, signal);
    Object.assign(this, { traces, drawnKey: key });
    this.painted();
    const { faults } = loaded;
    this.say(faults || (traces.length ? "" : "No histograms in this range"), Boolean(faults));
  }

  painted() {
    const marks = this.traces.flatMap(({ data, color }) =>
      data.steps
        .filter((_, i) => data.nonfinite[i] > 0)
        .map((x) => ({ kind: "nonfinite", x, color })),
    );
    if (this.plot) fill(this.marks, badges(marks, this.plot));
    super.painted();
  }

  stops() {
    return this.traces.flatMap(({ data }) => data.steps);
  }

  describe(x) {
    const rows = this.traces.map(({ run, color, data }) => {
      const i = nearest(data.steps, x);
      const text = (column) => short(Number(column[i]));
      return {
        run,
        color,
        x: data.steps[i],
        y: Number(data.quantiles["0.5"][i]),
        step: count(data.steps[i]),
        min: text(data.min),
        low: text(data.quantiles["0.05"]),
        median: text(data.quantiles["0.5"]),
        high: text(data.quantiles["0.95"]),
        max: text(data.max),
        nonfinite: data.nonfinite[i] > 0 && count(data.nonfinite[i]),
      };
    });
    if (!rows.length) return null;
    const xs = rows.map((row) => row.x);
    const { x: step, run } = rows[nearest(xs, x)];
    const columns = [
      ["min", "min"],
      ["low", "5%"],
      ["median", "median"],
      ["high", "95%"],
      ["max", "max"],
      ["nonfinite", "not finite"],
      ["step", "step"],
    ];
    return { x: step, step, run, points: rows, content: table(columns, rows) };
  }
}
