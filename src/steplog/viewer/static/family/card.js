// One card for a family of series. The gallery puts the chart of one of them beside it.

import { PlotCard } from "../cards/plot-card.js";
import { get } from "../data/api.js";
import { Pace } from "../data/pace.js";
import { shown, stamp } from "../data/runs.js";
import { declare, state, toggle, update } from "../data/state.js";
import { extent, nearest } from "../drawing/curves.js";
import { badges, beginnings } from "../drawing/marks.js";
import { choice } from "../widgets/controls.js";
import { fill, h, letters, setOptions, who } from "../widgets/dom.js";
import { count, plural } from "../widgets/format.js";
import { COLORS, theme } from "../widgets/theme.js";
import { HeatView } from "./heat.js";
import { LinesView } from "./lines.js";

const MOST_LINES = 600;
const MOST_RUNS = 10;
const AXIS_PIXELS = 40; // Of the plot's height, and of its width.
const [BAND_PIXELS, LABEL_PIXELS] = [2, 14];

// Lists of patterns. A family that is in neither of two opposite lists gets what suits it.
declare({ heat: [], lines: [], linear: [], absolute: [] });
declare({ layersOf: "" }); // The run whose families are shown.

function decoded(data) {
  const part = data.heat ?? data.lines ?? {};
  for (const [key, text] of Object.entries(part)) {
    if (typeof text !== "string") continue;
    const letters = atob(text);
    const bytes = new Uint8Array(letters.length);
    for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
    part[key] = new (key === "rows" ? Int32Array : Float32Array)(bytes.buffer);
  }
  return data;
}

/** The `members` of a family as a number, with a bit for each of its names. */
function bits({ family, members }) {
  if (members.length === family.names.length) return null;
  const names = new Set(members.map(({ name }) => name));
  const digits = family.names.map((name) => +names.has(name)).reverse();
  return BigInt(`0b${digits.join("")}`).toString(16);
}

export class Family extends PlotCard {
  constructor(name) {
    super(name);
    const word = (text, title, onclick) => h("button.word", { title, onclick }, text);
    this.buttons = {
      heat: word("Heat map", "A row for each series", () => this.choose("heat", "lines")),
      lines: word("Lines", "A line for each series", () => this.choose("lines", "heat")),
      relative: word("Relative", "Each row over its own median", () => toggle("absolute", name)),
      log: word("Log", "Log scale", () =>
        this.view?.log ? this.choose("linear", "log") : this.choose("log", "linear"),
      ),
      apart: word("All charts", "Also a chart for each series", () => toggle("apart", name)),
    };
    this.choice = choice("layersOf", {}, { class: "quiet", "aria-label": `Run of ${name}` });
    this.tools.before(h(".modes", this.choice, Object.values(this.buttons)));
    this.legend = h(".explained");
    this.body.after(this.legend);
    this.element.classList.add("family");
    this.pair = h(".pair");
    this.pace = new Pace(() => this.refresh());
    const label = this.surface.getAttribute("aria-label");
    this.surface.setAttribute("aria-label", `${label} Up and Down choose a series, O opens it.`);
  }

  choose(key, opposite) {
    const others = (list) => state[list].filter((name) => name !== this.name);
    update({ [key]: [...others(key), this.name], [opposite]: others(opposite) });
  }

  chosen(key, opposite) {
    if (state[key].includes(this.name)) return true;
    return state[opposite].includes(this.name) ? false : undefined;
  }

  flag(alarm) {
    super.flag(alarm);
    // A live finding does not swap the run under the pointer.
    if (!this.flaggedRun || !this.pair.matches(":hover")) this.flaggedRun = alarm?.runId;
  }

  show(entries, tile) {
    const isHeat = this.chosen("heat", "lines") ?? tile.family.names.length > COLORS;
    const entryOf = (id) => entries.find(({ run }) => run.id === id);
    const one = entryOf(state.layersOf) ?? (isHeat && (entryOf(this.flaggedRun) ?? entries[0]));
    Object.assign(this, { tile, isHeat, drawnRuns: one ? [one] : entries });
    const runs = entries.map(({ run }) => [run.id, run.short.brief]);
    setOptions(this.choice, isHeat ? runs : [["", "All runs"], ...runs], one ? one.run.id : "");
    this.choice.hidden = entries.length < 2;
    const pressed = {
      heat: isHeat,
      lines: !isHeat,
      relative: !state.absolute.includes(this.name),
      apart: state.apart.includes(this.name),
    };
    for (const key in pressed) this.buttons[key].setAttribute("aria-pressed", pressed[key]);
    this.buttons.relative.hidden = !isHeat;
    this.buttons.log.hidden = isHeat;
    this.pair.classList.toggle("stacked", state.wide.includes(this.name));
    super.show(entries);
  }

  release() {
    super.release();
    Object.assign(this, { view: null, traces: [], drawnKey: null, drawnStamps: null });
  }

  question(runs) {
    const { isHeat, tile } = this;
    const height = Math.max(this.body.offsetHeight - AXIS_PIXELS, LABEL_PIXELS);
    const gutter = Number.parseFloat(getComputedStyle(this.element).getPropertyValue("--gutter"));
    return {
      pattern: this.name,
      among: shown().map(({ run }) => run.id),
      only: bits(tile),
      open: tile.beside.name === state.open ? state.open : null,
      mode: isHeat ? "heat" : "lines",
      rows: Math.floor(isHeat ? height / BAND_PIXELS : MOST_LINES / runs),
      relative: +!state.absolute.includes(this.name),
      labels: isHeat ? Math.floor(height / LABEL_PIXELS) : COLORS,
      width: letters(1.1 * (gutter + AXIS_PIXELS)),
      x: state.x,
      x_min: state.zoom[0],
      x_max: state.zoom[1],
    };
  }

  async load(signal) {
    const [all, log, logX] = [this.drawnRuns, this.chosen("log", "linear"), state.logx];
    const entries = all.slice(0, MOST_RUNS);
    if (!entries.length) return;
    const query = this.question(entries.length);
    const looks = entries.map(({ run, color }) => [run.id, color]);
    const key = JSON.stringify([query, looks, log, logX, theme()]);
    const stamps = JSON.stringify(entries.map(({ run }) => stamp(run)));
    if (key === this.drawnKey && (stamps === this.drawnStamps || this.pace.isResting()))
      return this.painted();

    const request = () => Promise.all(entries.map((entry) => this.trace(entry, query, signal)));
    const loaded = await (key === this.drawnKey ? this.pace.run(request) : request());
    signal.throwIfAborted();
    const traces = loaded.filter(({ data }) => data?.x?.length);
    const isHeat = query.mode === "heat" && traces.length > 0;
    const view = isHeat ? new HeatView(traces, query.relative) : new LinesView(traces, log);
    this.element.classList.toggle("as-heat", isHeat);
    const xKind = { step: "step", elapsed: "time" }[query.x] ?? "value";
    const picture = { ...view.picture(), x: rangeOf(traces, logX) };
    this.view = null;
    await this.draw({ log: Boolean(view.log), logX, xKind, isHeat }, picture, signal);
    Object.assign(this, { view, traces, drawnKey: key, drawnStamps: stamps });
    this.buttons.log.setAttribute("aria-pressed", Boolean(view.log));
    this.explain(loaded, all.length);
    this.painted();
  }

  async trace(entry, query, signal) {
    try {
      return {
        ...entry,
        data: decoded(await get("family", { run: entry.run.id, ...query }, signal)),
      };
    } catch (error) {
      return { ...entry, fault: `${entry.run.label}: ${error.message}` };
    }
  }

  explain(loaded, runs) {
    const width = ({ data }) =>
      Math.max(...data.step.map((first, i) => data.last_step[i] - first + 1));
    const steps = Math.max(1, ...this.traces.map(width));
    const axis = state.x.replace(/^series:/, "");
    fill(
      this.legend,
      this.view.legend(),
      steps > 1 && h("span", `The most extreme of each ${plural(steps, "step")}`),
      runs > loaded.length && h("span", `The newest ${loaded.length} of ${count(runs)} runs`),
      this.traces.some(({ data }) => data.unplaced) &&
        h("span", `Steps without ${axis} are left out`),
    );
    this.legend.title = [...this.legend.children].map((part) => part.textContent).join(" · ");
    const faults = loaded.flatMap(({ fault }) => fault ?? []).join("; ");
    const absent = loaded.filter(({ data }) => data?.absent).map(({ run }) => run.label);
    if (faults) this.say(faults, true);
    else if (absent.length) this.say(`No ${axis} for the x axis in ${absent.join(", ")}`);
    else this.say(this.traces.length ? "" : "No values in this range");
  }

  painted() {
    if (!this.view || !this.plot) return;
    const restarts = this.traces.flatMap(beginnings);
    fill(this.marks, this.view.overlay(this.plot), badges(restarts, this.plot));
    super.painted();
  }

  stops() {
    return this.traces?.flatMap(({ data }) => data.x) ?? [];
  }

  describe(x, pixelY) {
    if (!this.view || !this.traces.length) return null;
    const first = this.traces[0].data;
    const row = this.row ?? Math.max(first.names.indexOf(this.tile.beside.name), 0);
    const at = this.view.at(this.plot, nearest(first.x, x), this.plot.pixelX(x), pixelY, row);
    const { run, data } = at.trace;
    const [name, step, last] = [
      data.names[at.row],
      data.step[at.column],
      data.last_step[at.column],
    ];
    const steps = step < last ? `Steps ${count(step)}–${count(last)}` : `Step ${count(step)}`;
    const content = h(
      ".cell",
      h(".title", h("b", steps), who(at.trace)),
      h("p.name", name),
      h("p", at.text),
      at.note && h("p.fault", at.note),
      h(
        "p.muted",
        `${pixelY === null ? "↑ ↓ choose a series · O opens it" : "Click to open this series"}`,
      ),
    );
    const point = { x: data.x[at.column], y: at.y, color: at.color ?? "var(--text)" };
    return { x: point.x, run, step, name, row: at.row, points: [point], content };
  }

  lift(event) {
    const isClick = this.dragFrom != null && this.brush.hidden && !event.shiftKey;
    if (isClick) this.move(event); // A finger has not hovered.
    super.lift(event);
    if (isClick) this.open();
  }

  key(event) {
    const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const isOurs = (by || event.key === "o") && !(event.ctrlKey || event.metaKey || event.altKey);
    if (!isOurs || !this.view || !this.traces.length) return super.key(event);
    event.preventDefault();
    if (!by) return this.open();
    if (this.place) this.row = this.view.step(this.place.row, by);
    this.read(this.place?.x ?? this.stops().at(-1), null);
  }

  open() {
    if (this.place) update({ open: this.place.name });
  }
}

/** The zoom, or else all that the traces span. */
function rangeOf(traces, logX) {
  const all = extent(
    traces.map(({ data }) => data.x),
    (x) => !logX || x > 0,
  );
  const [low, high] = state.zoom.length ? state.zoom : (all ?? [1, 2]);
  const start = logX && low <= 0 ? (all?.[0] ?? 1) : low;
  return start < high ? [start, high] : [logX ? start / 2 : start - 1, start + 1];
}
