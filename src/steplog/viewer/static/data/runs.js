// The runs that the server knows, what it says of them, which are shown, and in what colours.

import { COLORS, color, freeSlot } from "../widgets/theme.js";
import { get, serial } from "./api.js";
import { groupBy } from "./lists.js";
import { state, update } from "./state.js";

const NEWEST = 8;
export const MOST_LINES = 100; // Each is a run or a group.
export const MOST_SHOWN = 300; // Runs, in all groups together.
const POLL_MS = 700;

/** The letters of a label that fit each place. A run's `short` has a label under each key. */
export const room = { list: 28, brief: 28, table: 34, legend: 24 };

/**
 * `matching` are the runs that pass the filter `find`, and `doubts` what is wrong with its terms.
 * `groups` gives each group's place, `by` the keys that make them, and `keys` those on offer.
 * `roster` changes when any run's label, status, tags or config does.
 * `epoch` grows when the server comes back, so that whatever failed meanwhile is asked again.
 */
export const store = {
  byId: new Map(),
  all: [],
  find: "",
  matching: [],
  doubts: [],
  groups: new Map(),
  by: [],
  keys: [],
  roster: null,
  roots: [],
  problems: [],
  loaded: false,
  error: null,
  epoch: 0,
};

/** What the runs are grouped by: nothing, `seeds`, or some of `key:KEY`. */
export const grouping = () => [state.group].flat().filter(Boolean);

// The ticks from before a choice in the Group menu, until the user changes them.
let regrouped = null;

/** Starts to poll. Gives a function to call after a change of the state or of `room`. */
export function watchRuns(changed) {
  const rows = new Map();
  const question = () => ({ find: state.find, group: grouping(), width: Object.values(room) });
  let [roster, selection, answered] = [null, null, null];

  const select = serial(async () => {
    const asked = question();
    const key = JSON.stringify([asked, roster]);
    if (key === answered || !store.loaded) return;
    try {
      [selection, answered] = [await get("selection", asked), key];
      store.find = asked.find;
    } catch (error) {
      // The next poll asks again.
      [selection, answered] = [{ ...selection, problems: [error.message] }, null];
    }
    index(rows, selection);
    if (answered) completeGroups(asked.group);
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
      if (answer.selection) {
        [selection, answered] = [answer.selection, JSON.stringify([asked, roster])];
        store.find = asked.find;
      }
      Object.assign(store, {
        roots: answer.roots,
        problems: answer.problems,
        loaded: true,
        error: null,
      });
      if (news) index(rows, selection);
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
function index(rows, { runs, groups, by, keys, roster, problems }) {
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
    groups: new Map(Object.keys(groups).map((group, i) => [group, i])),
    by,
    keys,
    roster,
  });
}

/** The runs of each line that `runs` would give: of a group, or one run that is in none. */
const byLine = (runs) => groupBy(runs, (run) => run.group ?? run);

const readable = () => store.matching.filter((run) => run.status !== "unreadable");

const ticked = (ids) => [...new Set(ids)].flatMap((id) => store.byId.get(id) ?? []);

/** The runs of each group, which are those that pass the filter or are ticked. */
export function members() {
  const runs = new Set([...readable(), ...(state.picked ? ticked(state.run) : [])]);
  return byLine([...runs].filter((run) => run.group));
}

/** The runs that the user asks for, by line. Those that pass a limit are `absent` as a whole. */
export function chosen() {
  const following = store.groups.size ? readable() : readable().slice(0, NEWEST);
  const [present, absent] = [[], []];
  let space = MOST_SHOWN;
  for (const runs of byLine(state.picked ? ticked(state.run) : following).values()) {
    const fits = runs.length <= space && present.length < MOST_LINES;
    (fits ? present : absent).push(runs);
    if (fits) space -= runs.length;
  }
  return { present, absent };
}

/**
 * The runs on the charts, newest first, each as {run, color, group, groupSize}. Runs of one group
 * share a colour. Fewer than `groupSize` of them are shown only if the user has left some unticked.
 */
export function shown() {
  const runs = chosen().present.flat();
  const groups = members();
  // A line keeps the colour of its place when others come and go, unless an older one looks alike.
  const [slots, taken, entries] = [new Map(), [], []];
  for (const run of runs.sort((a, b) => a.age - b.age)) {
    const { group } = run;
    const key = group ?? run;
    if (!slots.has(key)) {
      if (taken.length === COLORS) taken.length = 0;
      slots.set(key, freeSlot(store.groups.get(group) ?? run.age, taken));
      taken.push(slots.get(key));
    }
    const groupSize = groups.get(group)?.length;
    entries.unshift({ run, group, groupSize, color: color(slots.get(key)) });
  }
  return entries;
}

/** Makes these runs the selection. Where they are too many, the first ones are shown. */
export function pick(runs) {
  regrouped = null;
  update({ picked: true, run: idsOf(runs) });
}

export function followNewest() {
  regrouped = null;
  update({ picked: false, run: [] });
}

/** Ticks the runs, or unticks them if all are shown. */
export function flip(runs) {
  const ids = new Set(idsOf(runs));
  const now = chosen().present.flat();
  const others = now.filter((run) => !ids.has(run.id));
  pick(now.length - others.length === ids.size ? others : [...runs, ...others]);
}

const idsOf = (runs) => runs.map((run) => run.id);

/** Groups the runs anew. A ticked run then brings its whole group along. */
export function regroup(group) {
  regrouped = state.picked ? { run: regrouped?.run ?? state.run, pending: true } : null;
  update({ group });
}

function completeGroups(by) {
  if (!regrouped?.pending || `${by}` !== `${grouping()}`) return;
  regrouped.pending = false;
  const own = ticked(regrouped.run);
  const groups = new Set(own.map((run) => run.group));
  const others = readable().filter((run) => run.group && groups.has(run.group));
  update({ run: [...new Set(idsOf([...own, ...others]))] }, { quiet: true });
}

/** Text that changes whenever the run's data may have. */
export const stamp = (run) => `${store.epoch} ${run.version}`;
