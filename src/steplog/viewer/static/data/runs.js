// The runs that the server knows, what it says of them, which are shown, and in what colours.

import { COLORS, color } from "../widgets/theme.js";
import { get, serial } from "./api.js";
import { state, update } from "./state.js";

const NEWEST = 8;
export const MOST_SHOWN = 100;
const POLL_MS = 700;

/** The letters of a label that fit each place. A run's `short` has a label under each key. */
export const room = { list: 28, brief: 28, table: 40 };

/**
 * `matching` are the runs that pass the filter, and `doubts` what the server says of its terms.
 * `epoch` grows when the server comes back, so that whatever failed meanwhile is asked again.
 */
export const store = {
  byId: new Map(),
  all: [],
  matching: [],
  doubts: [],
  differing: [],
  roots: [],
  problems: [],
  loaded: false,
  error: null,
  epoch: 0,
};

/** What the runs are grouped by: nothing, `seeds`, or some of `key:KEY`. */
export const grouping = () => [state.group].flat().filter(Boolean);

/** Starts to poll. Gives a function to call after a change of the state or of `room`. */
export function watchRuns(changed) {
  const rows = new Map();
  const question = () => ({ find: state.find, group: state.group, width: Object.values(room) });
  let [roster, selection, answered] = [null, null, null];

  const select = serial(async () => {
    const key = JSON.stringify([question(), roster]);
    if (key === answered || !store.loaded) return;
    try {
      [selection, answered] = [await get("selection", question()), key];
    } catch (error) {
      // The next poll asks again.
      [selection, answered] = [{ ...selection, problems: [error.message] }, null];
    }
    index(rows, selection);
    changed();
  });

  async function poll(since) {
    const before = JSON.stringify([store.error, store.problems]);
    const asked = question();
    let [news, cursor] = [false, null];
    try {
      // The first answer brings the selection with it.
      const answer = await get("runs", store.loaded ? { since } : asked);
      news = answer.whole || answer.runs.length > 0;
      if (store.error) store.epoch += 1;
      if (answer.whole) rows.clear();
      for (const run of answer.runs) rows.set(run.id, run);
      ({ roster, cursor } = answer);
      if (answer.selection)
        [selection, answered] = [answer.selection, JSON.stringify([asked, roster])];
      Object.assign(store, {
        roots: answer.roots,
        problems: answer.problems,
        loaded: true,
        error: null,
      });
      if (news) {
        store.differing = differingKeys([...rows.values()]);
        index(rows, selection);
      }
      select();
    } catch (error) {
      store.error = error.message;
    }
    setTimeout(poll, document.hidden ? 5000 : POLL_MS, cursor);
    if (news || before !== JSON.stringify([store.error, store.problems])) changed();
  }

  poll();
  return select;
}

/** A run is listed once both the table and the selection have it. */
function index(rows, { runs, groups, problems }) {
  const byPlace = (labels) =>
    Object.fromEntries(Object.keys(room).map((place, i) => [place, labels[i]]));
  const all = runs
    .filter(({ id }) => rows.has(id))
    .map((run, i, { length }) => ({
      ...rows.get(run.id),
      ...run,
      age: length - 1 - i,
      short: byPlace(run.short),
      shortGroup: run.group && byPlace(groups[run.group]),
    }));
  Object.assign(store, {
    all,
    byId: new Map(all.map((run) => [run.id, run])),
    matching: all.filter((run) => run.passed),
    doubts: problems,
  });
}

export function differingKeys(runs) {
  const configs = runs.map((run) => run.config).filter((config) => Object.keys(config).length);
  const keys = new Set(configs.flatMap(Object.keys));
  return [...keys].filter((key) => {
    const first = JSON.stringify(configs[0][key]);
    return configs.some((config) => JSON.stringify(config[key]) !== first);
  });
}

export const settingOf = (run, key) =>
  Object.hasOwn(run.config, key) ? run.config[key] : undefined;

/** The runs on the charts, each as {run, group, color}. Runs of one group share a colour. */
export function shown() {
  const runs = state.picked
    ? [...new Set(state.run)].flatMap((id) => store.byId.get(id) ?? []).slice(0, MOST_SHOWN)
    : store.matching
        .filter((run) => run.status !== "unreadable")
        .slice(0, grouping().length ? 4 * NEWEST : NEWEST);
  // A run keeps the colour of its age when others come and go, unless an older one has it.
  const [slots, taken, entries] = [new Map(), new Set(), []];
  for (const run of runs.sort((a, b) => a.age - b.age)) {
    const { group } = run;
    const key = group ?? run;
    if (!slots.has(key)) {
      let slot = group ? slots.size % COLORS : run.age % COLORS;
      if (taken.size === COLORS) taken.clear();
      while (taken.has(slot)) slot = (slot + 1) % COLORS;
      taken.add(slot);
      slots.set(key, slot);
    }
    entries.unshift({ run, group, color: color(slots.get(key)) });
  }
  return entries;
}

export const pick = (ids) => update({ picked: true, run: ids.slice(0, MOST_SHOWN) });

export function flip(id) {
  const ids = shown().map(({ run }) => run.id);
  pick(ids.includes(id) ? ids.filter((other) => other !== id) : [id, ...ids]);
}

/** Text that changes whenever the run's data may have. */
export const stamp = (run) => `${store.epoch} ${run.version}`;
