// Which series of the shown runs are unusual, as the server ranks them.

import { get, serial } from "./api.js";
import { catalog } from "./catalog.js";
import { Pace } from "./pace.js";
import { shown, stamp } from "./runs.js";

const HEAD_START_MS = 150; // For the first charts, whose requests then come first.
const AT_ONCE = 16;

/**
 * `found` holds the server's findings, each with its `runId`, the most telling first, and `leads`
 * those of `steplog check`. `waiting` tells that a shown run has not been judged yet, and
 * `isFirstLook` that this is the page's first.
 */
export const unusual = { found: [], leads: [], errors: [], waiting: true, isFirstLook: true };

/** Gives a function to call at each render, which `changed` must cause. */
export function watchUnusual(changed) {
  const held = new Map();
  let [started, merged] = [false, null];

  function merge() {
    const runs = shown().map(({ run }) => run);
    const key = JSON.stringify(runs.map((run) => [run.id, held.get(run.id)?.stamp]));
    if (key === merged) return;
    merged = key;
    const answers = runs.map((run) => ({ run, ...held.get(run.id) }));
    const all = answers.flatMap(({ run, found = [] }) =>
      found.map((finding) => ({ ...finding, runId: run.id })),
    );
    const leaders = all.filter((one) => !one.follows).sort((a, b) => b.score - a.score);
    const leads = answers.flatMap(({ run, findings = [] }) =>
      findings.map((finding) => ({ ...finding, runId: run.id })),
    );
    Object.assign(unusual, {
      leads: leads.sort((a, b) => a.recovered - b.recovered),
      found: [...leaders, ...all.filter((one) => one.follows)],
      errors: answers.flatMap(({ run, error }) => (error ? `${run.label}: ${error}` : [])),
      waiting: answers.some((answer) => !answer.stamp),
    });
  }

  const pace = new Pace(() => ask());
  const ask = serial(async () => {
    const runs = shown().map(({ run }) => run);
    for (const id of held.keys()) if (!runs.some((run) => run.id === id)) held.delete(id);
    const fresh = runs.filter((run) => !held.has(run.id));
    const stale = runs.filter((run) => held.get(run.id)?.stamp !== stamp(run));
    if (!stale.length || (!fresh.length && pace.isResting())) return;
    // The newest run by itself, and then ever more at once.
    const some = fresh.length ? fresh.slice(0, Math.min(1 + 3 * held.size, AT_ONCE)) : stale;
    const [stamps, ids] = [some.map(stamp), some.map((run) => run.id)];
    const request = () => get("unusual", { run: ids }).catch((error) => error);
    const answer = await (fresh.length ? request() : pace.run(request));
    ids.forEach((id, i) =>
      held.set(id, { ...(answer.runs?.[id] ?? { error: answer.message }), stamp: stamps[i] }),
    );
    merge();
    changed();
    unusual.isFirstLook &&= unusual.waiting;
  });

  return () => {
    merge();
    if (started) ask();
    else if (catalog.loaded)
      setTimeout(() => {
        started = true;
        ask();
      }, HEAD_START_MS);
  };
}
