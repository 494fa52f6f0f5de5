// Histograms over time: a heat map for one run, or the quantiles of all shown runs.

import { get } from "../data/api.js";
import { band, extent, nearest, padded } from "../drawing/curves.js";
import { h, fill, setOptions } from "../widgets/dom.js";
import { count, short } from "../widgets/format.js";
import { badges } from "../drawing/marks.js";
import { PlotCard, zoomTo } from "./plot-card.js";
import { table } from "../drawing/readout.js";
import { stamp } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { theme } from "../widgets/theme.js";

function cells({ steps, edges, counts }, fill_color) {
  const middle = (i, j) =>
    steps[j] === undefined ? steps[i] + (j - i) * 0.5 : (steps[i] + steps[j]) / 2;
  return counts.flatMap((bins, i) => {
    const most = Math.max(...bins);
    const [left, right] = [middle(i, i - 1), middle(i, i + 1)];
    // The root keeps a thin tail visible beside the mode.
    return bins.flatMap((n, j) =>
      n > 0
        ? {
            left,
            right,
            bottom: edges[j],
            top: edges[j + 1],
            fill_color,
            fill_alpha: 0.04 + 0.7 * Math.sqrt(n / most),
          }
        : [],
    );
  });
}

export class Distribution extends PlotCard {
  constructor(name) {
    super(name);
    this.choice = h("select.quiet", {
      "aria-label": "Run",
      onchange: () => this.choose(this.choice.value),
    });
    this.tools.prepend(this.choice);
    Object.assign(this, { held: new Map(), traces: [] });
  }

  /** The choice of a run is shared with the other distributions, and with the logs. */
  choose(of) {
    update({ of });
  }

  release() {
    super.release();
    Object.assign(this, { held: new Map(), traces: [], drawnKey: null });
  }

  zoom(low, high) {
    if (state.x !== "step") update({ x: "step", zoom: [] });
    zoomTo(low, high);
  }

  async load(signal) {
    const one = this.entries.find(({ run }) => run.id === state.of);
    const entries = one ? [one] : this.entries;
    setOptions(
      this.choice,
      [["", "All runs"], ...this.entries.map(({ run }) => [run.id, run.short.brief])],
      one ? state.of : "",
    );
    this.choice.hidden = this.entries.length < 2;
    const zoom = state.x === "step" ? state.zoom : [];
    const key = JSON.stringify([
      zoom,
      theme(),
      entries.map(({ run, color }) => [run.id, stamp(run), color]),
    ]);
    if (key === this.drawnKey) return;

    const range = zoom.length ? { start: Math.floor(zoom[0]), stop: Math.ceil(zoom[1]) + 1 } : {};
    const [held, faults] = [new Map(), []];
    const loaded = await Promise.all(
      entries.map(async (entry) => {
        const id = JSON.stringify([entry.run.id, stamp(entry.run), zoom]);
        const data =
          this.held.get(id) ??
          (await get(
            "histograms",
            { run: entry.run.id, name: this.name, points: 80, bins: 48, ...range },
            signal,
          ).catch((error) => void faults.push(`${entry.run.label}: ${error.message}`)));
        held.set(id, data);
        return data?.steps.length ? { ...entry, data } : [];
      }),
    );
    signal.throwIfAborted();
    const traces = loaded.flat();

    const layers = {
      cells: traces.length === 1 ? cells(traces[0].data, traces[0].color) : [],
      bands: [],
      lines: [],
      dots: [],
    };
    for (const { data, color } of traces) {
      const q = (level) => data.quantiles[level].map(Number);
      layers.lines.push({ xs: data.steps, ys: q("0.5"), line_color: color, line_alpha: 1 });
      if (data.steps.length === 1)
        layers.dots.push({
          x: data.steps[0],
          y: q("0.5")[0],
          size: 5,
          fill_color: color,
          line_color: color,
        });
      if (traces.length === 1) continue;
      for (const [low, high] of [
        ["0.05", "0.95"],
        ["0.25", "0.75"],
      ]) {
        layers.bands.push(
          ...band(data.steps, q(low), q(high)).map((shape) => ({
            ...shape,
            fill_color: color,
            fill_alpha: 0.12,
          })),
        );
      }
    }
    const steps = extent(traces.map(({ data }) => data.steps)) ?? [0, 1];
    const x = zoom.length ? zoom : steps[0] < steps[1] ? steps : [steps[0] - 1, steps[0] + 1];
    const y = extent(
      traces.length === 1
        ? [traces[0].data.edges]
        : [...layers.bands, ...layers.lines].map((shape) => shape.ys),
    );
    await this.draw({ log: false, xKind: "step" }, { x, y: padded(y), layers }, signal);
    Object.assign(this, { held, traces, drawnKey: key });
    this.painted();
    this.say(
      faults.join("; ") || (traces.length ? "" : "No histograms in this range"),
      faults.length > 0,
    );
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
        label: run.short.brief,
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
    const { x: step, run } =
      rows[
        nearest(
          rows.map((row) => row.x),
          x,
        )
      ];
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
