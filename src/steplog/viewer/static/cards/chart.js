// The chart of one scalar series.

import { catalog } from "../data/catalog.js";
import { Lines } from "../data/lines.js";
import { stamp } from "../data/runs.js";
import { state, toggle } from "../data/state.js";
import { badges, marksOf, tips } from "../drawing/marks.js";
import { picture } from "../drawing/picture.js";
import { readout } from "../drawing/readout.js";
import { fill, h } from "../widgets/dom.js";
import { theme } from "../widgets/theme.js";
import { PlotCard } from "./plot-card.js";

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
    Object.assign(this, { lines: new Lines(), attempts: new Map(), drawnKey: null, view: null });
  }

  release() {
    super.release();
    this.forget();
  }

  async load(signal) {
    const { name, entries } = this;
    const { x, zoom } = state;
    const query = {
      name,
      x,
      x_min: zoom[0],
      x_max: zoom[1],
      points: state.wide.includes(name) ? 1400 : 500,
    };
    const options = {
      amount: state.smooth,
      bands: state.band,
      log: state.log.includes(name),
      zoom,
    };
    const abandoned = state.hidden ? entries.flatMap(abandonedAttempts) : [];
    const key = JSON.stringify([
      query,
      options,
      theme(),
      abandoned.map((attempt) => attempt.key),
      entries.map(({ run, group, color }) => [
        run.id,
        run.short.brief,
        run.shortGroup?.table,
        stamp(run),
        group,
        color,
      ]),
    ]);
    if (key !== this.drawnKey) {
      const [lines, hidden] = await Promise.all([
        this.lines.load(
          entries.map(({ run }) => run),
          query,
          signal,
        ),
        this.loadHidden(abandoned, query, signal),
      ]);
      const all = entries.map((entry, i) => ({ ...entry, line: lines[i] }));
      const traces = all.filter(({ line }) => line.step);
      const shapes = picture(traces, hidden, options);
      await this.draw(
        { log: options.log, xKind: { step: "step", elapsed: "time" }[x] ?? "value" },
        shapes,
        signal,
      );
      this.view = { traces, means: shapes.means, peaks: shapes.peaks, plot: this.plot };
      this.drawnKey = key;
      this.explain(all, shapes.blank, options.log);
    }
    this.view.marks = this.view.traces.flatMap((trace) => marksOf(trace, name));
    this.painted();
  }

  async loadHidden(abandoned, query, signal) {
    this.attempts = new Map(
      abandoned.map(({ key }) => [key, this.attempts.get(key) ?? new Lines()]),
    );
    const curves = await Promise.all(
      abandoned.map(async ({ key, run, color, attempt, from }) => {
        const [line] = await this.attempts.get(key).load([run], { ...query, attempt }, signal);
        const past = (_, i) => line.last_step[i] >= from;
        return line.step ? { color, x: line.x.filter(past), y: line.value.filter(past) } : [];
      }),
    );
    return curves.flat();
  }

  explain(all, blank, log) {
    const failed = all.filter(({ line }) => line.error);
    const absent = all.filter(({ line }) => line.absent).map(({ run }) => run.label);
    if (failed.length)
      this.say(failed.map(({ run, line }) => `${run.label}: ${line.error}`).join("; "), true);
    else if (absent.length && state.x.startsWith("series:"))
      this.say(`No ${state.x.slice(7)} for the x axis in ${absent.join(", ")}`);
    else
      this.say(
        blank
          ? `No ${log ? "positive" : "finite"} values${state.zoom.length ? " in this range" : ""}`
          : "",
      );
  }

  painted() {
    if (!this.view?.marks || this.view.plot !== this.plot) return;
    fill(this.marks, tips(this.view.peaks, this.plot), badges(this.view.marks, this.plot));
    super.painted();
  }

  stops() {
    return this.view?.traces.flatMap(({ line }) => line.x) ?? [];
  }

  describe(x, pixelY) {
    return this.view?.marks && this.view.plot === this.plot ? readout(this.view, x, pixelY) : null;
  }
}

/** The attempts of a run that a restart hid in part, and the step from which it did. */
function abandonedAttempts({ run, color }) {
  const attempts = catalog.marks.get(run.id)?.attempts ?? [];
  return attempts
    .filter((attempt) => attempt.hidden)
    .map(({ number }) => {
      const later = attempts.filter((other) => other.restart && other.number > number);
      const from = Math.min(...later.map((other) => other.start_step ?? -Infinity));
      return { key: `${number} ${from} ${run.id}`, run, color, attempt: number, from };
    });
}
