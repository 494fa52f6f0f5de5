// The chart of one scalar series.

import { catalog } from "../data/catalog.js";
import { Lines, Means } from "../data/lines.js";
import { stamp } from "../data/runs.js";
import { declare, state, toggle } from "../data/state.js";
import { badges, marksOf, tips } from "../drawing/marks.js";
import { picture } from "../drawing/picture.js";
import { readout } from "../drawing/readout.js";
import { fill, h } from "../widgets/dom.js";
import { count, short, stepRange } from "../widgets/format.js";
import { theme } from "../widgets/theme.js";
import { PlotCard } from "./plot-card.js";

declare({ logx: false });

export class Chart extends PlotCard {
  constructor(name) {
    super(name);
    this.toggles.log = h(
      "button.icon.word",
      { title: "Log scale", "aria-label": "Log scale", onclick: () => toggle("log", name) },
      "log",
    );
    this.tools.prepend(this.toggles.log);
    this.forget();
  }

  forget() {
    Object.assign(this, { lines: new Lines(), means: new Means(), attempts: new Map() });
    this.drawnKey = this.view = null;
  }

  release() {
    super.release();
    this.forget();
  }

  async load(signal) {
    const { name, entries } = this;
    const { x, zoom, smooth, logx: logX } = state;
    const points = state.wide.includes(name) ? 1400 : 500;
    const query = { name, x, x_min: zoom[0], x_max: zoom[1], points, smooth, log_x: +logX };
    const options = { bands: state.band, log: state.log.includes(name), logX, zoom };
    const hidden = state.hidden ? entries.flatMap(abandonedAttempts) : [];
    const key = JSON.stringify([
      query,
      options,
      theme(),
      hidden.map((attempt) => attempt.key),
      entries.map(({ run, ...looks }) => [run.id, run.short, run.shortGroup, stamp(run), looks]),
    ]);
    if (key !== this.drawnKey) {
      const [singles, allGroups, abandoned] = await Promise.all([
        this.loadSingles(
          entries.filter(({ group }) => !group),
          query,
          signal,
        ),
        this.loadGroups(
          entries.filter(({ group }) => group),
          query,
          signal,
        ),
        this.loadAbandoned(hidden, query, signal),
      ]);
      const members = allGroups.flatMap((group) => group.members);
      const traces = [...singles, ...abandoned].filter(({ line }) => line.step);
      const groups = allGroups.filter(({ mean }) => mean.step);
      const shapes = picture(traces, groups, options);
      const xKind = { step: "step", elapsed: "time" }[x] ?? "value";
      await this.draw({ log: options.log, logX, xKind }, shapes, signal);
      const marked = [...traces, ...members.filter(({ line }) => line.nonfinite)];
      const range = { x: shapes.x, y: shapes.y };
      this.view = { traces, groups, marked, range, peaks: shapes.peaks, plot: this.plot };
      this.drawnKey = key;
      this.explain([...singles, ...members], abandoned, options, shapes.blank);
    }
    this.view.marks = this.view.marked.flatMap((trace) => marksOf(trace, name));
    this.painted();
  }

  async loadSingles(entries, query, signal) {
    const lines = await this.lines.load(runsOf(entries), query, signal);
    return entries.map((entry, i) => ({ ...entry, line: lines[i] }));
  }

  async loadGroups(entries, query, signal) {
    const keys = [...new Set(entries.map(({ group }) => group))];
    const groups = keys.map((key) => entries.filter(({ group }) => group === key));
    const means = await this.means.load(groups.map(runsOf), query, signal);
    return groups.map((members, i) => ({
      members: members.map((entry) => ({ ...entry, line: means[i].members[entry.run.id] })),
      size: Math.max(members[0].groupSize ?? 0, members.length),
      color: members[0].color,
      mean: means[i],
    }));
  }

  loadAbandoned(hidden, query, signal) {
    this.attempts = new Map(hidden.map(({ key }) => [key, this.attempts.get(key) ?? new Lines()]));
    const load = async ({ key, run, color, attempt }) => {
      const asked = { ...query, attempt, abandoned: 1 };
      const [line] = await this.attempts.get(key).load([run], asked, signal);
      return { run, color, attempt, line };
    };
    return Promise.all(hidden.map(load));
  }

  /** Says below the chart whatever it does not show. */
  explain(visible, abandoned, options, blank) {
    const faults = [...visible, ...abandoned]
      .filter(({ line }) => line.error)
      .map(({ run, line }) => `${run.label}: ${line.error}`);
    if (faults.length) return this.say([...new Set(faults)].join("; "), true);
    const notes = [
      ...axisNotes(visible),
      ...groupNotes(this.view.groups),
      ...scaleNotes(this.view, options),
    ];
    const where = state.zoom.length ? " in this range" : "";
    this.say(notes.join(" ") || (blank ? `No finite values${where}` : ""));
  }

  painted() {
    if (!this.view?.marks || this.view.plot !== this.plot) return;
    fill(this.marks, tips(this.view.peaks, this.plot), badges(this.view.marks, this.plot));
    super.painted();
  }

  stops() {
    const { traces = [], groups = [] } = this.view ?? {};
    return [...traces, ...groups].flatMap(({ line, mean }) => (line ?? mean).x);
  }

  describe(x, pixelY) {
    return this.view?.marks && this.view.plot === this.plot ? readout(this.view, x, pixelY) : null;
  }
}

const runsOf = (entries) => entries.map(({ run }) => run);

/** The attempts of a run that a restart hid in part. */
function abandonedAttempts({ run, color }) {
  return (catalog.marks.get(run.id)?.attempts ?? [])
    .filter((attempt) => attempt.hidden)
    .map(({ number }) => ({ key: `${number} ${run.id}`, run, color, attempt: number }));
}

const some = (labels) =>
  labels.slice(0, 2).join(", ") + (labels.length > 2 ? ` and ${labels.length - 2} more` : "");

function axisNotes(traces) {
  if (!state.x.startsWith("series:")) return [];
  const name = state.x.slice(7);
  const absent = traces.filter(({ line }) => line.absent).map(({ run }) => run.short.brief);
  const spans = traces.flatMap(({ line }) => (line.unplaced ? stepRange(...line.unplaced) : []));
  const steps = new Set(spans).size === 1 ? `steps ${spans[0]}` : "the steps";
  return [
    absent.length && `No ${name} for the x axis in ${some(absent)}.`,
    spans.length && `Points outside ${steps}, where ${name} is known, are not drawn.`,
  ].filter(Boolean);
}

function groupNotes(groups) {
  const partial = groups.filter(({ mean, size }) => mean.n.some((n) => n > 0 && n < size));
  const labels = partial.map(({ members, mean, size }) => {
    const [label, most] = [members[0].run.shortGroup.brief, Math.max(...mean.n)];
    return most < size ? `${label} (${most} of ${size} runs)` : label;
  });
  return labels.length ? [`Dotted where runs are missing from the mean: ${some(labels)}.`] : [];
}

function scaleNotes({ traces, groups }, { log, logX, zoom }) {
  const shown = (x) => !zoom.length || (x >= zoom[0] && x <= zoom[1]);
  const lost = [
    ...traces.map(({ line }) => [line.low_x, line.low, line.low_step]),
    ...groups.map(({ mean }) => [mean.x, mean.value, mean.step]),
  ].flatMap(([xs, values, steps]) => {
    const i = values.findIndex((value, i) => log && value <= 0 && shown(xs[i]));
    return i < 0 ? [] : `${short(values[i], 3)} at step ${count(steps[i])}`;
  });
  const columns = [...traces, ...groups].map(({ line, mean }) => (line ?? mean).x);
  const unplaced = logX && columns.some((xs) => xs.some((x) => x <= 0 && shown(x)));
  return [
    lost.length && `The log scale leaves out zero and negative values, such as ${lost[0]}.`,
    unplaced && "The log scale leaves out points at an x of zero or less.",
  ].filter(Boolean);
}
