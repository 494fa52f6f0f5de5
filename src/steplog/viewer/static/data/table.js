// The columns of the Runs tab, which the server chooses, and each run's values in them.

import { count, exact, short } from "../widgets/format.js";
import { get, serial } from "./api.js";
import { stamp, store } from "./runs.js";
import { declare, state, update } from "./state.js";

const BATCH = 100;
const RECHECK_MS = 3000; // A live run seldom gains a series.
export const STATS = { last: "Last", best: "Best", min: "Lowest", max: "Highest" };

// What was chosen in a column's heading, each as NAME:min, NAME:max or NAME:last.
declare({ best: [] });

const ownChoice = (name) => ["min", "max", "last"].find((d) => state.best.includes(`${name}:${d}`));

/** Makes one column show its `direction`, or with none, what all columns show. */
export function setDirection(name, direction) {
  const others = state.best.filter((goal) => goal !== `${name}:${ownChoice(name)}`);
  update({ best: direction ? [...others, `${name}:${direction}`] : others });
}

export class RunTable {
  answer = { runs: [], metrics: [], settings: [], notes: [] };
  asked = { question: null, stamps: null, at: 0, timer: 0 };
  summaries = new Map(); // By run id: {key, stamp, values}.
  listed = [];
  fault = "";

  /** `changed()` is called when an answer has come. */
  constructor(changed) {
    this.changed = changed;
    this.load = serial(async () => {
      if ((await this.loadColumns()) || (await this.loadSummaries())) changed();
    });
  }

  /** Asks for what is out of date, from the top of `listed`. */
  refresh(listed) {
    this.listed = listed;
    this.load();
  }

  async ask(route, query) {
    this.fault = "";
    return get(route, query).catch((error) => {
      this.fault = error.message;
    });
  }

  async loadColumns() {
    const { asked } = this;
    const query = { find: store.find, pattern: state.columns, pin: state.pin };
    const question = JSON.stringify([query, store.roster, store.epoch]);
    const stamps = store.matching.map(stamp).join();
    clearTimeout(asked.timer);
    if (question === asked.question) {
      if (stamps === asked.stamps) return false;
      const wait = asked.at + RECHECK_MS - performance.now();
      if (wait > 0) {
        asked.timer = setTimeout(this.changed, wait);
        return false;
      }
    }
    this.answer = (await this.ask("columns", query)) ?? this.answer;
    Object.assign(asked, { question, stamps, at: performance.now() });
    return true;
  }

  get goals() {
    return this.answer.metrics.map(({ name, direction }) => [name, ownChoice(name) ?? direction]);
  }

  async loadSummaries() {
    const { goals, summaries } = this;
    const key = JSON.stringify(goals);
    const held = (run) => summaries.get(run.id);
    const changed = this.listed.filter((run) => held(run)?.stamp !== stamp(run));
    const stale = [...new Set([...this.lacking(), ...changed])].slice(0, BATCH);
    if (!stale.length || !goals.length) return false;
    const stamps = stale.map(stamp);
    const answer = await this.ask("summary", {
      name: goals.map(([name]) => name),
      best: goals.map((goal) => goal.join(":")),
      run: stale.map((run) => run.id),
    });
    stale.forEach(({ id }, i) => {
      const found = Object.entries(answer?.runs[id] ?? {});
      const values = found.map(([name, one]) => [`${name}:${answer.directions[name]}`, one]);
      summaries.set(id, { key, stamp: stamps[i], values: new Map(values) });
    });
    return true;
  }

  /** The listed runs whose values in these columns have not come yet. */
  lacking() {
    const key = JSON.stringify(this.goals);
    const lacks = (run) => this.summaries.get(run.id)?.key !== key;
    return this.answer.metrics.length ? this.listed.filter(lacks) : [];
  }

  /** A column has `value(run)` to sort by, `text(run)` and `hint(run)`. `over` is its subtitle. */
  metrics() {
    return this.answer.metrics.map(({ name, label, main, direction: usual }) => {
      const own = ownChoice(name);
      const direction = own ?? usual;
      const stat = Object.hasOwn(STATS, state.stat) ? state.stat : "last";
      const which = own ? "best" : stat;
      const entry = (run) => this.summaries.get(run.id)?.values.get(`${name}:${direction}`);
      const value = (run) => (entry(run)?.[which] == null ? undefined : Number(entry(run)[which]));
      const step = (run) => entry(run)[which === "last" ? "step" : `${which}_step`];
      return {
        key: `metric:${name}`,
        title: name,
        label,
        kind: "number",
        over: which === "best" ? direction : which,
        own,
        main,
        direction,
        value,
        fault: (run) => !Number.isFinite(value(run) ?? 0),
        text: (run) => (value(run) === undefined ? "" : short(value(run))),
        hint: (run, spell = exact) =>
          value(run) === undefined ? null : `${spell(value(run))} at step ${count(step(run))}`,
      };
    });
  }

  /** A run's value is the index of its setting among those of the column, which are in order. */
  settings() {
    const rows = new Map(this.answer.runs.map((id, i) => [id, i]));
    return this.answer.settings.map(({ key, label, texts, short, brief, of, scale, places }) => {
      const value = (run) => of[rows.get(run.id)];
      const unset = (run) => value(run) === null;
      return {
        key: `config:${key}`,
        title: key,
        label,
        kind: "setting",
        over: "config",
        axis: { scale, places, labels: brief },
        value,
        unset,
        text: (run) => (unset(run) ? "unset" : (short[value(run)] ?? "")),
        hint: (run) => texts[value(run)],
      };
    });
  }
}
