// Fetches one name's buckets for each run, and afterwards only what is new.

import { get } from "./api.js";
import { stamp } from "./runs.js";

const COLUMNS = [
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

function decode(line) {
  if (!line.step) return line;
  for (const column of ["x", "value", "low", "high", "low_x", "high_x"])
    line[column] = line[column].map((v) => Number(v ?? NaN));
  return line;
}

function extend(old, line) {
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
    const key = JSON.stringify(query);
    const held = new Map(
      runs.map((run) => [run.id, key === this.key ? this.held.get(run.id) : undefined]),
    );
    const stale = runs.filter((run) => held.get(run.id)?.stamp !== stamp(run));
    if (stale.length) {
      const stamps = stale.map(stamp);
      const cursor = stale.map((run) => held.get(run.id)?.cursor ?? "");
      const { series } = await get(
        "series",
        { ...query, run: stale.map((run) => run.id), cursor },
        signal,
      );
      stale.forEach(({ id }, i) =>
        held.set(id, { ...extend(held.get(id), decode(series[i])), stamp: stamps[i] }),
      );
    }
    Object.assign(this, { held, key });
    return runs.map((run) => held.get(run.id));
  }
}
