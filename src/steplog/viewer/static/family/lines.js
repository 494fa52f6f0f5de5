// A family as lines on one plot. The unusual ones and the opened one stand out.

import { state } from "../data/state.js";
import { band, extent, nearest, padded } from "../drawing/curves.js";
import { badges } from "../drawing/marks.js";
import { h, swatch } from "../widgets/dom.js";
import { count, short } from "../widgets/format.js";
import { COLORS, color as palette, token } from "../widgets/theme.js";

const WIDE = 30; // Positive values that span this factor get a log scale, unless told otherwise.

export class LinesView {
  /** `traces` are {run, color, data}. `log` may be undefined. */
  constructor(traces, log) {
    const range = extent(traces.flatMap(({ data }) => [data.lines.low, data.lines.high]));
    this.log = log ?? Boolean(range && range[0] >= 0 && range[1] > WIDE * range[0]);
    this.traces = traces;
    const isFew = traces.length === 1 && traces[0].data.names.length <= COLORS;
    this.curves = traces.flatMap((trace) => {
      const { x, names, flags, lines } = trace.data;
      return lines.rows.map((row, i) => {
        const isFlagged = flags.some((flag) => flag.row === row);
        const isOpen = names[row] === state.open;
        const alone = token(isFlagged ? "bad" : "text");
        const stands = isFlagged || isOpen;
        const color = isFew ? palette(row) : stands && traces.length === 1 ? alone : trace.color;
        const ys = lines.values.subarray(i * x.length, (i + 1) * x.length);
        return { trace, row, color, ys, stands: stands || isFew };
      });
    });
    this.isFew = isFew;
  }

  usable = (value) => (this.log && !(value > 0) ? NaN : value);

  picture() {
    const layers = { bands: [], faint: [], lines: [], dots: [] };
    const line_alpha = Math.min(0.7, Math.max(0.12, 3 / Math.sqrt(this.curves.length)));
    for (const { trace, ys, color, stands } of this.curves) {
      // A series that is logged less often than the others is joined across its empty cells.
      const xs = trace.data.x.filter((_, i) => !Number.isNaN(ys[i]));
      const values = [...ys].filter((y) => !Number.isNaN(y)).map(this.usable);
      const shape = { xs, ys: values, line_color: color, line_alpha: stands ? 1 : line_alpha };
      layers[stands ? "lines" : "faint"].push(shape);
      if (xs.length === 1)
        layers.dots.push({ x: xs[0], y: values[0], size: 4, fill_color: color, line_color: color });
    }
    const y = extent(
      [
        ...this.traces.flatMap(({ data }) => [data.lines.low, data.lines.high]),
        ...this.curves.map((c) => c.ys),
      ],
      (value) => !this.log || value > 0,
    );
    for (const { data, color } of this.traces) {
      if (data.lines.rows.length === data.names.length) continue;
      const low = [...data.lines.low].map((value) => Math.max(value, y?.[0]));
      for (const shape of band(data.x, low, [...data.lines.high].map(this.usable)))
        layers.bands.push({ ...shape, fill_color: color, fill_alpha: 0.18 });
    }
    return { y: padded(y, this.log), layers };
  }

  overlay(plot) {
    const marks = this.traces.flatMap(({ data, color }) =>
      data.lines.nonfinite.map(({ column }) => ({ kind: "nonfinite", x: data.x[column], color })),
    );
    return badges(marks, plot);
  }

  /** The nearest line, as {trace, row, column, y, text}. Without `pixelY`, that of `row`. */
  at(plot, _column, pixelX, pixelY, row) {
    const x = plot.dataX(pixelX);
    const columns = new Map(this.traces.map((trace) => [trace, nearest(trace.data.x, x)]));
    const away = ({ trace, ys, stands, row: own }) => {
      if (pixelY === null) return Math.abs(own - row);
      const column = columns.get(trace);
      const across = plot.pixelX(trace.data.x[column]) - pixelX;
      const pixels = Math.hypot(across, plot.pixelY(this.usable(ys[column])) - pixelY);
      return Number.isNaN(pixels) ? 1e9 : pixels - (stands ? 4 : 0);
    };
    const curve = this.curves.reduce((a, b) => (away(b) < away(a) ? b : a));
    const [{ trace }, column] = [curve, columns.get(curve.trace)];
    const y = curve.ys[column];
    const bad = trace.data.lines.nonfinite.find((mark) => mark.column === column);
    const more = bad?.count > 1 ? ` and ${count(bad.count - 1)} more` : "";
    const note = bad && `NaN or ∞ in ${trace.data.names[bad.row]}${more}`;
    const text = Number.isNaN(y) ? "No finite value" : short(y);
    return { trace, row: curve.row, column, y, text, note, color: curve.color };
  }

  step(row, by) {
    const { rows } = this.traces[0].data.lines;
    return rows[Math.min(Math.max(nearest(rows, row) + by, 0), rows.length - 1)];
  }

  legend() {
    const all = this.traces.reduce((sum, { data }) => sum + data.names.length, 0);
    const drawn = this.curves.length;
    const hasHidden = this.log && this.curves.some(({ ys }) => ys.some((y) => y <= 0));
    const key = ([row, text]) => h("span.key", swatch(palette(row)), text);
    return [
      this.isFew && [...this.traces[0].data.labels].sort((a, b) => a[0] - b[0]).map(key),
      drawn < all && h("span", `${count(drawn)} of ${count(all)} lines; the band holds all`),
      hasHidden && h("span", "Values of 0 or less are left out"),
    ];
  }
}
