// What the shown runs have: their names, and their attempts and health events.

import { get, serial } from "./api.js";
import { shown, stamp, store } from "./runs.js";
import { state } from "./state.js";

/**
 * `names` holds {name, type, runs: Set of ids, family}, where a family is {pattern, names}.
 * `marks` is by run id, in units of `marksX`.
 */
export const catalog = {
  names: [],
  errors: {},
  error: null,
  loaded: false,
  marks: new Map(),
  marksX: null,
};

const shortened = new Map(); // By width: {key, labels}, where `key` tells what was asked.
const news = new EventTarget();

/** The name in `width` letters. It is whole until the server has answered, which renders anew. */
export function shortName(name, width) {
  if (name.length <= width) return name;
  const run = shown().map(({ run }) => run.id);
  const key = JSON.stringify([run, catalog.names.length, store.epoch]);
  const held = shortened.get(width) ?? { labels: new Map() };
  if (held.key !== key) {
    shortened.set(width, Object.assign(held, { key }));
    get("labels", { run, width })
      .catch(() => ({ labels: [] })) // Whole names will do, and the page reports a lost server.
      .then(({ labels }) => {
        if (held.key === key) held.labels = new Map(labels);
        news.dispatchEvent(new Event("labels"));
      });
  }
  return held.labels.get(name) ?? name;
}

export function watchCatalog(changed) {
  news.addEventListener("labels", changed);
  const asked = { names: null, ids: null, marks: null, notBefore: 0, timer: 0 };

  const names = serial(async () => {
    const runs = shown().map(({ run }) => run);
    const ids = runs.map((run) => run.id);
    const key = JSON.stringify([ids, runs.map(stamp)]);
    if (key === asked.names) return;
    // A live run seldom gains a name, so a long list is asked for less often.
    const wait = asked.notBefore - performance.now();
    clearTimeout(asked.timer);
    if (wait > 0 && JSON.stringify(ids) === asked.ids) {
      asked.timer = setTimeout(names, wait);
      return;
    }
    Object.assign(asked, { names: key, ids: JSON.stringify(ids) });
    try {
      const [answer, { families }] = ids.length
        ? await Promise.all([get("names", { run: ids }), get("families", { run: ids })])
        : [{ names: [], errors: {} }, { families: [] }];
      const familyOf = new Map(families.flatMap((one) => one.names.map((name) => [name, one])));
      catalog.names = answer.names.map((entry) => ({
        ...entry,
        runs: new Set(entry.runs.map((i) => ids[i])),
        family: entry.type === "scalar" ? familyOf.get(entry.name) : undefined,
      }));
      Object.assign(catalog, { errors: answer.errors, error: null });
    } catch (error) {
      catalog.error = error.message;
    }
    catalog.loaded = true;
    asked.notBefore = performance.now() + catalog.names.length;
    changed();
  });

  const marks = serial(async () => {
    const { x } = state;
    const runs = shown().map(({ run }) => run);
    const kept = new Map(
      runs.map((run) => [run.id, x === catalog.marksX ? catalog.marks.get(run.id) : undefined]),
    );
    const stale = runs.filter((run) => kept.get(run.id)?.stamp !== stamp(run));
    if (!stale.length) return;
    const stamps = stale.map(stamp);
    const answer = await get("marks", { run: stale.map((run) => run.id), x }).catch(() => null);
    if (!answer) return; // The charts report the same fault, and the next change asks again.
    stale.forEach(({ id }, i) =>
      kept.set(id, { attempts: [], events: [], ...answer.runs[id], stamp: stamps[i] }),
    );
    Object.assign(catalog, { marks: kept, marksX: x });
    changed();
  });

  return () => Promise.all([names(), marks()]);
}
