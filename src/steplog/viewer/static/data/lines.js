// Fetches one name's line for each run or group, and afterwards only what is new.

import { get } from "./api.js";
import { stamp } from "./runs.js";

const COLUMNS = [
  "since",
  "step",
  "x",
  "time",
  "last_step",
  "n",
  "value",
  "low",
  "high",
  "low_step",
  "high_step",
  "low_x",
  "high_x",
  "rank",
];

const numbers = (values) => values.map((v) => Number(v ?? NaN));

function decode(line, columns) {
  if (line.step) for (const column of columns) line[column] = numbers(line[column]);
  return line;
}

function extend(old, line) {
  if (line.shape) {
    const { keep, y, ...rest } = line.shape;
    line.shape = { ...rest, y: (old?.shape?.y.slice(0, keep) ?? []).concat(numbers(y)) };
  } else if (line.step) line.shape = old?.shape;
  if (line.from == null || !old?.step) return line;
  const cut = old.step.findIndex((step) => step >= line.from);
  for (const column of COLUMNS)
    line[column] = old[column].slice(0, cut < 0 ? undefined : cut).concat(line[column]);
  for (const marks of ["nonfinite", "provisional"])
    line[marks] = old[marks].filter((mark) => mark.step < line.from).concat(line[marks]);
  return line;
}

export class Lines {
  held = new Map();

  /** Gives a line for each of `runs`. `query` holds the name, axis, zoom and attempt. */
  async load(runs, query, signal) {
    // Another amount of smoothing needs only a new shape, so the buckets stay.
    const key = JSON.stringify({ ...query, smooth: null });
    const state = (run) => `${query.smooth} ${stamp(run)}`;
    const held = new Map(
      runs.map((run) => [run.id, key === this.key ? this.held.get(run.id) : undefined]),
    );
    const stale = runs.filter((run) => held.get(run.id)?.stamp !== state(run));
    if (stale.length) {
      const stamps = stale.map(state);
      const cursor = stale.map((run) => held.get(run.id)?.cursor ?? "");
      const { series } = await get(
        "series",
        { ...query, run: stale.map((run) => run.id), cursor },
        signal,
      );
      stale.forEach(({ id }, i) =>
        held.set(id, {
          ...extend(held.get(id), decode(series[i], ["value", "low", "high"])),
          stamp: stamps[i],
        }),
      );
    }
    Object.assign(this, { held, key });
    return runs.map((run) => held.get(run.id));
  }
}

export class Means {
  held = new Map();

  /** Gives a mean for each of `groups`, which are lists of runs. */
  async load(groups, query, signal) {
    const keys = groups.map((runs) => JSON.stringify([query, runs.map((r) => [r.id, stamp(r)])]));
    const held = new Map(keys.map((key) => [key, this.held.get(key)]));
    const stale = groups.flatMap((runs, i) =>
      held.get(keys[i]) ? [] : runs.map((r) => [r.id, i]),
    );
    if (stale.length) {
      const [run, group] = [0, 1].map((part) => stale.map((pair) => pair[part]));
      const { means } = await get("means", { ...query, run, group }, signal);
      for (const mean of means)
        held.set(keys[mean.group], decode(mean, ["value", "deviation", "y", "spread"]));
    }
    this.held = held;
    return keys.map((key) => held.get(key));
  }
}
