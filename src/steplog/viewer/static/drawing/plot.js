// The only module that knows BokehJS. It draws numbers and nothing else: Bokeh reads labels as
// TeX and tooltips as HTML, so every name is shown by the page's own elements instead.

import { duration, tickLabels } from "../widgets/format.js";
import { token } from "../widgets/theme.js";
import { padded } from "./curves.js";

let library;

/** Starting BokehJS blocks the page for a while, which is best spent waiting for the server. */
export function startLibrary() {
  library ??= new Promise((onload, reject) => {
    const onerror = () => reject(new Error("BokehJS did not load. Reload the page."));
    const src = document.getElementById("bokeh").href;
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
  return library;
}

const TIME_STEPS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400,
];

export const decimal = (size) =>
  [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(size))).find((s) => s >= size);

export function multiples(step, start, end) {
  const first = Math.ceil(start / step);
  return Array.from({ length: Math.floor(end / step) - first + 1 }, (_, i) => (first + i) * step);
}

function timeTicks(start, end) {
  const least = (end - start) / 5;
  const step =
    least < 1
      ? decimal(least)
      : (TIME_STEPS.find((s) => s >= least) ?? 86400 * decimal(least / 86400));
  return multiples(step, start, end);
}

// Below two decades Bokeh's own ticks are evenly spaced in value, so their labels collide.
export function logTicks(start, end, most) {
  const [low, high] = [Math.log10(start), Math.log10(end)];
  if (high - low < 0.8) return multiples(decimal((end - start) / (most - 1)), start, end);
  if (high - low > 3)
    return multiples(Math.ceil((high - low) / most), low, high).map((power) => 10 ** power);
  const mantissas = high - low > 2 ? [1, 3] : [1, 2, 5];
  return multiples(1, low - 1, high)
    .flatMap((power) => mantissas.map((m) => m * 10 ** power))
    .filter((t) => t >= start && t <= end);
}

function xTicks({ xKind, logX }, [start, end]) {
  if (!logX || (xKind === "time" && end < 6 * start)) return timeTicks(start, end);
  const ticks = logTicks(start, end, 6);
  if (xKind === "step") return ticks.filter(Number.isInteger);
  // The round times that are nearest to those ticks.
  const ratio = (a, b) => Math.abs(Math.log(a / b));
  const round = (t) =>
    t < 1 || t > 86400 ? t : TIME_STEPS.reduce((a, b) => (ratio(b, t) < ratio(a, t) ? b : a));
  return xKind === "time" ? ticks.map(round) : ticks;
}

const columns = (...names) => Object.fromEntries(names.map((name) => [name, { field: name }]));

// From back to front: [glyph, the columns of a row, fixed properties].
const LAYERS = {
  cells: [
    "Quad",
    ["left", "right", "bottom", "top", "fill_color", "fill_alpha"],
    { line_color: null },
  ],
  bands: ["Patches", ["xs", "ys", "fill_color", "fill_alpha"], { line_color: null }],
  faint: [
    "MultiLine",
    ["xs", "ys", "line_color", "line_alpha"],
    { line_width: 1.25, line_join: "round" },
  ],
  dashed: [
    "MultiLine",
    ["xs", "ys", "line_color", "line_alpha"],
    { line_width: 1.25, line_dash: [4, 3] },
  ],
  dotted: [
    "MultiLine",
    ["xs", "ys", "line_color", "line_alpha"],
    { line_width: 1.6, line_dash: [1, 3], line_cap: "round" },
  ],
  lines: [
    "MultiLine",
    ["xs", "ys", "line_color", "line_alpha"],
    { line_width: 1.6, line_join: "round" },
  ],
  dots: ["Scatter", ["x", "y", "size", "fill_color", "line_color"], { line_width: 1.25 }],
};

export class Plot {
  /**
   * `xKind` is "step", "time" or "value". `log` and `logX` set log scales, whose ranges must be
   * positive. A change of any option needs a new plot.
   */
  static async create(host, options, picture) {
    await startLibrary();
    const plot = new Plot(options);
    plot.set(picture);
    plot.view = await Bokeh.require("core/build_views").build_view(plot.model);
    plot.view.build(host);
    await plot.view.ready;
    return plot;
  }

  constructor({ log, logX, xKind }) {
    const M = Bokeh.Models;
    Object.assign(this, { log, logX, xKind, sources: {} });
    const axis = (Axis, ticker, labels) => {
      const formatter = new M.BasicTickFormatter();
      formatter.doFormat = labels;
      return new Axis({
        ticker,
        formatter,
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_tick_out: 0,
        major_tick_in: 0,
        minor_tick_out: 0,
        major_label_standoff: 7,
        major_label_text_color: token("muted"),
        major_label_text_font: token("sans"),
        major_label_text_font_size: "11px",
      });
    };
    const whole = xKind === "step" ? { min_interval: 1 } : {};
    this.xTicker =
      xKind === "time" || logX
        ? new M.FixedTicker({ ticks: [] })
        : new M.BasicTicker({ desired_num_ticks: 5, ...whole });
    const yTicker = log
      ? new M.FixedTicker({ ticks: [] })
      : new M.BasicTicker({ desired_num_ticks: 5 });
    this.yTicker = yTicker;
    const below = axis(
      logX ? M.LogAxis : M.LinearAxis,
      this.xTicker,
      xKind === "time" ? (ticks) => ticks.map(duration) : tickLabels,
    );
    below.axis_line_color = token("line-strong");
    this.model = new M.Plot({
      sizing_mode: "stretch_both",
      toolbar_location: null,
      title: null,
      context_menu: null,
      lod_threshold: null,
      x_range: new M.Range1d({ start: 1, end: 2 }),
      y_range: new M.Range1d({ start: 1, end: 2 }),
      x_scale: logX ? new M.LogScale() : new M.LinearScale(),
      y_scale: log ? new M.LogScale() : new M.LinearScale(),
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_left: 46,
      min_border_right: 16,
      min_border_top: 12,
      min_border_bottom: 24,
      below: [below],
      left: [axis(log ? M.LogAxis : M.LinearAxis, yTicker, tickLabels)],
      center: [new M.Grid({ dimension: 1, ticker: yTicker, grid_line_color: token("grid") })],
    });
  }

  /** A picture has the ranges `x` and `y`, and `layers` of rows. Resolves once it is drawn. */
  async draw(picture) {
    this.set(picture);
    await this.view.ready;
  }

  set({ x, y, layers }) {
    const M = Bokeh.Models;
    if (this.xKind === "time" || this.logX) this.xTicker.ticks = xTicks(this, x);
    if (this.log) this.yTicker.ticks = logTicks(...y, 8);
    const [start, end] = padded(x, this.logX, 0.01); // So that the dots at the ends are whole.
    this.model.x_range.setv({ start, end });
    this.model.y_range.setv({ start: y[0], end: y[1] });
    let added = false;
    for (const [name, [Glyph, fields, fixed]] of Object.entries(LAYERS)) {
      const rows = layers[name] ?? [];
      const data = Object.fromEntries(
        fields.map((field) => [field, rows.map((row) => row[field])]),
      );
      if (this.sources[name]) this.sources[name].data_source.data = data;
      else if (rows.length) {
        // A layer costs time even when it is empty, so it is made on first use.
        const glyph = new M[Glyph]({ ...columns(...fields), ...fixed });
        this.sources[name] = new M.GlyphRenderer({
          glyph,
          data_source: new M.ColumnDataSource({ data }),
        });
        added = true;
      }
    }
    if (added)
      this.model.renderers = Object.keys(LAYERS).flatMap((name) => this.sources[name] ?? []);
  }

  onPaint(listener) {
    if (!this.listener) this.view.repainted.connect(() => this.disposed || this.listener());
    this.listener = listener;
  }

  /** The area inside the axes, in pixels from the host's corner. */
  get frame() {
    const { left, right, top, bottom } = this.view.frame.bbox;
    return { left, right, top, bottom };
  }

  pixelX = (x) => this.view.frame.x_scale.compute(x);
  pixelY = (y) => this.view.frame.y_scale.compute(y);
  dataX = (pixel) => this.view.frame.x_scale.invert(pixel);

  dispose() {
    this.disposed = true;
    this.view.remove();
  }
}
