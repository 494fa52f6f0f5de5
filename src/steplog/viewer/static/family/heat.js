// A family as a heat map of one run: a band for each series, or for a few, against x.

import { state, update } from "../data/state.js";
import { h } from "../widgets/dom.js";
import { count, short } from "../widgets/format.js";
import { paintHeat, RELATIVE, ramp } from "./paint.js";

const SNAP_PIXELS = 5;

export class HeatView {
  /** `trace` is {run, color, data}. */
  constructor([trace], relative) {
    Object.assign(this, { trace, relative, canvas: h("canvas.heat") });
    this.bands = Math.ceil(trace.data.names.length / trace.data.heat.each);
  }

  picture() {
    return { y: [0, 1], layers: {} };
  }

  /** What lies over the plot. */
  overlay(plot) {
    const { data } = this.trace;
    const { top, bottom, left, right } = plot.frame;
    const key = `${[top, bottom, left, right]}`;
    if (key !== this.paintedFor) this.cells = paintHeat(this.canvas, plot, data, this.relative);
    this.paintedFor = key;
    const flagged = new Set(data.flags.map(({ row }) => row));
    const label = ([row, text]) =>
      h(
        "span",
        {
          class: flagged.has(row) ? "flagged" : data.names[row] === state.open && "open",
          style: { top: `${this.pixelY(row, plot)}px` },
          title: data.names[row],
          onclick: () => update({ open: data.names[row] }),
        },
        text,
      );
    const ring = ({ row, column }) => {
      const [x, y] = [plot.pixelX(data.x[column]), this.pixelY(row, plot)];
      return x >= left && x <= right && h(".ring", { style: { left: `${x}px`, top: `${y}px` } });
    };
    const labels = h(".rows", { style: { width: `calc(var(--gutter) + ${left}px)` } });
    labels.append(...data.labels.map(label));
    return [this.canvas, labels, data.flags.map(ring)];
  }

  pixelY(row, { frame: { top, bottom } }) {
    const band = Math.floor(row / this.trace.data.heat.each);
    return top + ((band + 0.5) / this.bands) * (bottom - top);
  }

  /** The cell at a place, as {trace, row, column, y, text}. Without `pixelY`, at `row`. */
  at(plot, column, pixelX, pixelY, row) {
    const { trace } = this;
    const { heat, x, flags } = trace.data;
    const { top, bottom, left, right } = plot.frame;
    let band = Math.floor(row / heat.each);
    if (pixelY !== null) {
      band = Math.floor(((pixelY - top) / (bottom - top)) * this.bands);
      // A thin band is hard to hit, so a flagged one draws the pointer.
      const near = flags.find((f) => Math.abs(this.pixelY(f.row, plot) - pixelY) <= SNAP_PIXELS);
      if (near) band = Math.floor(near.row / heat.each);
    }
    band = Math.min(Math.max(band, 0), this.bands - 1);
    const width = Math.round(right - left);
    const painted = this.cells[band * width + Math.min(Math.floor(pixelX - left), width - 1)];
    const cell = pixelY !== null && painted >= 0 ? painted : band * x.length + column;
    const [value, ratio, heed] = [heat.values[cell], heat.ratios[cell], heat.heed[cell]];
    const finite = Number.isFinite(value) && `${short(value)}, ${short(ratio, 3)}× its median`;
    const texts = [heed === Infinity && "NaN or ∞", finite].filter(Boolean);
    const y = 1 - (band + 0.5) / this.bands;
    const text = texts.join(", and ") || "No value";
    return { trace, row: heat.rows[cell], column: cell % x.length, y, text };
  }

  /** The next row up or down that the keyboard can reach. */
  step(row, by) {
    const { heat, names } = this.trace.data;
    return Math.min(Math.max(row + by * heat.each, 0), names.length - 1);
  }

  legend() {
    const { heat } = this.trace.data;
    const ends = this.relative
      ? [`÷${1 / RELATIVE[0]}`, `×${RELATIVE[1]}`]
      : heat.scale.map((v) => short(v, 2));
    const colors = `linear-gradient(to right, ${ramp(this.relative)})`;
    return [
      h("span.key", ends[0], h("i.ramp", { style: { background: colors } }), ends[1]),
      h("span.key", h("i.swatch.nonfinite"), "NaN/∞"),
      heat.each > 1 && h("span", `${count(heat.each)} series a row`),
    ];
  }
}
