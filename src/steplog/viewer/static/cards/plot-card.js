// A card with a plot: its life, and the pointer and keys that read and zoom it.

import { showLogs, state, update } from "../data/state.js";
import { ascending } from "../drawing/curves.js";
import { Plot, startLibrary } from "../drawing/plot.js";
import { resetZoom } from "../widgets/controls.js";
import { h } from "../widgets/dom.js";
import { theme } from "../widgets/theme.js";
import { hideTooltip, showTooltip } from "../widgets/tooltip.js";
import { Card } from "./card.js";

const KEYS = "Arrow keys read values, plus and minus zoom, 0 resets, Enter opens the logs.";

const drawn = new Set();
const report = () => (document.body.dataset.ready = drawn.size);
// Plots are made one to a task, so that the first is on screen before the last is begun.
let queue = Promise.resolve();

export function zoomTo(low, high) {
  if (!Number.isFinite(high - low)) return; // Zooming out on a log scale soon overflows.
  const least = state.x === "step" ? 2 : Math.max(Math.abs(high) * 1e-12, 1e-300);
  if (high - low < least) [low, high] = [(low + high - least) / 2, (low + high + least) / 2];
  const digits = Math.ceil(Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low))) + 4;
  const zoom =
    state.x === "step"
      ? [Math.floor(low + 1e-6), Math.ceil(high - 1e-6)]
      : [low, high].map((v) => +v.toPrecision(digits));
  update({ zoom });
}

export class PlotCard extends Card {
  /**
   * Subclasses define `stops()`, the x values that the arrow keys visit, and `describe(x, pixelY)`,
   * which gives {x, content, points, run, step, attempt} for the place nearest to x, or null.
   */
  constructor(name) {
    super(name);
    // Inert, or Bokeh's canvas would be a tab stop that does nothing.
    this.host = h(".plot", { inert: true });
    this.marks = h(".marks");
    this.cursor = h(".cursor", { hidden: true });
    this.brush = h(".brush", { hidden: true });
    this.surface = h(".surface", {
      tabindex: 0,
      role: "application",
      "aria-label": `Chart of ${name}. ${KEYS}`,
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.lift(event),
      onpointercancel: () => this.endDrag(),
      onpointerleave: () => this.leave(),
      onblur: () => this.leave(),
      ondblclick: resetZoom,
      onkeydown: (event) => this.key(event),
    });
    this.body.append(this.host, this.marks, this.cursor, this.brush, this.surface);
  }

  prepare() {
    return startLibrary();
  }

  async draw(options, picture, signal) {
    const key = JSON.stringify([options, theme()]);
    if (key === this.plotKey) await this.plot.draw(picture);
    else {
      const made = queue.then(async () => {
        signal.throwIfAborted();
        this.dropPlot();
        this.plot = await Plot.create(this.host, options, picture);
        this.plotKey = key;
      });
      queue = made.catch(() => {}).then(() => new Promise((resolve) => setTimeout(resolve)));
      await made;
    }
    if (signal.aborted) this.dropPlot();
    signal.throwIfAborted();
    this.range = picture.x;
    this.plot.onPaint(() => this.painted());
    drawn.add(this);
    report();
    this.painted();
  }

  /** Places what lies over the canvas. Called after each paint, since a resize moves the axes. */
  painted() {
    if (this.reading) this.read(...this.reading);
  }

  dropPlot() {
    this.plot?.dispose();
    this.plot = this.plotKey = null;
    drawn.delete(this);
  }

  release() {
    if (this.reading) this.leave();
    this.dropPlot();
    this.marks.replaceChildren();
    report();
  }

  local(event) {
    const { left, top } = this.surface.getBoundingClientRect();
    const { frame } = this.plot;
    return [Math.min(Math.max(event.clientX - left, frame.left), frame.right), event.clientY - top];
  }

  press(event) {
    if (!drawn.has(this) || event.button !== 0) return;
    this.dragFrom = this.local(event)[0];
    this.surface.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!drawn.has(this)) return;
    const [x, y] = this.local(event);
    if (this.dragFrom == null || Math.abs(x - this.dragFrom) < 4)
      return this.read(this.plot.dataX(x), y);
    this.leave();
    this.brush.hidden = false;
    Object.assign(this.brush.style, {
      left: `${Math.min(x, this.dragFrom)}px`,
      width: `${Math.abs(x - this.dragFrom)}px`,
    });
  }

  lift(event) {
    const from = this.dragFrom;
    this.endDrag();
    if (from == null || !drawn.has(this)) return;
    const [x] = this.local(event);
    if (Math.abs(x - from) >= 4)
      this.zoom(...[Math.min(x, from), Math.max(x, from)].map(this.plot.dataX));
    else if (event.shiftKey) this.openLogs();
  }

  endDrag() {
    this.dragFrom = null;
    this.brush.hidden = true;
  }

  zoom(low, high) {
    zoomTo(low, high);
  }

  key(event) {
    if (!drawn.has(this) || event.ctrlKey || event.metaKey || event.altKey) return;
    const [low, high] = this.range;
    const walk = (by) => {
      const stops = ascending(this.stops()).filter((x) => x >= low && x <= high);
      const here = this.place
        ? stops.findIndex((x) => x >= this.place.stop)
        : by > 0
          ? -1
          : stops.length;
      if (stops.length) this.read(stops[Math.min(Math.max(here + by, 0), stops.length - 1)], null);
    };
    const scale = (by) => {
      // In pixels, so that it holds on a log scale too.
      const ends = [low, high].map(this.plot.pixelX);
      const at = this.place ? this.plot.pixelX(this.place.x) : (ends[0] + ends[1]) / 2;
      this.zoom(...ends.map((end) => this.plot.dataX(at + (end - at) * by)));
    };
    const stride = event.shiftKey ? 20 : 1;
    const actions = {
      ArrowLeft: () => walk(-stride),
      ArrowRight: () => walk(stride),
      Home: () => walk(-Infinity),
      End: () => walk(Infinity),
      "+": () => scale(1 / 4),
      "=": () => scale(1 / 4),
      "-": () => scale(4),
      0: resetZoom,
      Enter: () => this.openLogs(),
      Escape: () => this.leave(),
    };
    if (!actions[event.key]) return;
    event.preventDefault();
    actions[event.key]();
  }

  /** Shows the values at `x`. `pixelY` is the pointer's height, or null for the keyboard. */
  read(x, pixelY) {
    const place = this.describe(x, pixelY);
    if (!place) return this.leave();
    Object.assign(this, { place: { ...place, stop: x }, reading: [x, pixelY] });
    for (const card of drawn)
      card.point(
        card.constructor === this.constructor ? place.x : null,
        card === this ? place.points : [],
      );
    const { left, top } = this.surface.getBoundingClientRect();
    const hint =
      pixelY === null
        ? "+ and − zoom · 0 resets · Enter opens the logs"
        : "Drag to zoom · double-click to reset · Shift-click for the logs";
    showTooltip(left + this.plot.pixelX(x), top + (pixelY ?? 20), place.content, h(".hint", hint));
  }

  point(x, points = []) {
    this.cursor.hidden = x === null || x < this.range[0] || x > this.range[1];
    if (this.cursor.hidden) return;
    const left = this.plot.pixelX(x);
    this.cursor.style.left = `${left}px`;
    const { top, bottom } = this.plot.frame;
    const inside = (pixel) => pixel >= top - 1 && pixel <= bottom + 1;
    const dots = points.filter((point) => inside(this.plot.pixelY(point.y)));
    this.cursor.replaceChildren(
      ...dots.map((point) =>
        h("i", {
          style: {
            left: `${this.plot.pixelX(point.x) - left}px`,
            top: `${this.plot.pixelY(point.y)}px`,
            background: point.color,
          },
        }),
      ),
    );
  }

  leave() {
    this.place = this.reading = null;
    hideTooltip();
    for (const card of drawn) card.point(null);
  }

  openLogs() {
    const { run, step, attempt } = this.place ?? {};
    if (!run) return;
    this.leave();
    showLogs(run, step, attempt);
  }
}

report();
