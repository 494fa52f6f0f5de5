// The runs that the server knows, which of them are shown, and in what colours.

import { get } from "./api.js";
import { matcher } from "./dom.js";
import { compare, setting } from "./format.js";
import { state, update } from "./state.js";
import { COLORS, color } from "./theme.js";

const NEWEST = 8;
export const MOST_SHOWN = 100;
const POLL_MS = 700;

/** `epoch` grows when the server comes back, so that whatever failed meanwhile is asked again. */
export const store = { byId: new Map(), all: [], differing: [], roots: [], problems: [], loaded: false, error: null, epoch: 0 };

export async function poll(changed, since = null) {
  const before = JSON.stringify([store.error, store.problems]);
  let news = false;
  try {
    const answer = await get("runs", { since });
    news = answer.whole || answer.runs.length > 0 || answer.removed.length > 0;
    if (store.error) store.epoch += 1;
    if (answer.whole) store.byId.clear();
    for (const id of answer.removed) store.byId.delete(id);
    for (const run of answer.runs) store.byId.set(run.id, run);
    Object.assign(store, { roots: answer.roots, problems: answer.problems, loaded: true, error: null });
    if (news) index();
    since = answer.cursor;
  } catch (error) {
    [store.error, since] = [error.message, null];
  }
  setTimeout(poll, document.hidden ? 5000 : POLL_MS, changed, since);
  if (news || before !== JSON.stringify([store.error, store.problems])) changed();
}

function index() {
  store.all = [...store.byId.values()].sort((a, b) => (b.created ?? 0) - (a.created ?? 0) || compare(a.id, b.id));
  const uses = new Map();
  for (const run of store.all) uses.set(run.name, (uses.get(run.name) ?? 0) + 1);
  store.all.forEach((run, i) => {
    run.label = uses.get(run.name) > 1 ? run.id : run.name;
    run.age = store.all.length - 1 - i;
  });
  store.differing = differingKeys(store.all);
}

export function differingKeys(runs) {
  const configs = runs.map((run) => run.config).filter((config) => Object.keys(config).length);
  const keys = new Set(configs.flatMap(Object.keys));
  return [...keys].filter((key) => {
    const first = JSON.stringify(configs[0][key]);
    return configs.some((config) => JSON.stringify(config[key]) !== first);
  });
}

export const valueOf = (run, key) => (Object.hasOwn(run.config, key) ? run.config[key] : undefined);

const RELATIONS = { "=": (c) => c === 0, "!=": (c) => c !== 0, "<": (c) => c < 0, "<=": (c) => c <= 0, ">": (c) => c > 0, ">=": (c) => c >= 0 };

/** The runs that pass every term of the filter: `lr>1e-4`, or a pattern for name or status. */
export function matching() {
  const tests = state.find.split(/\s+/).filter(Boolean).map((term) => {
    const named = matcher(term);
    const [, key, relation, text] = term.match(/^([^<>=!]+)(!=|<=|>=|<|>|=)(.+)$/) ?? [];
    return (run) => {
      // `lr` also stands for `optim.lr`.
      const value = key && valueOf(run, Object.hasOwn(run.config, key) ? key : Object.keys(run.config).find((full) => full.endsWith(`.${key}`)) ?? key);
      if (value === undefined) return named(run.label) || named(run.id) || run.status === term;
      return RELATIONS[relation](compare(value, typeof value === "number" && !Number.isNaN(+text) ? +text : text));
    };
  });
  return store.all.filter((run) => tests.every((test) => test(run)));
}

function groupOf(run) {
  if (state.group.startsWith("key:")) {
    const key = state.group.slice(4);
    return `${key}=${setting(valueOf(run, key)) || "unset"}`;
  }
  if (state.group !== "seeds" || !Object.keys(run.config).length) return null;
  const keys = store.differing.filter((key) => !/seed/i.test(key) && valueOf(run, key) !== undefined);
  return keys.map((key) => `${key}=${setting(run.config[key])}`).join(", ") || "all seeds";
}

/** The runs on the charts, each as {run, group, color}. Runs of one group share a colour. */
export function shown() {
  const runs = state.picked
    ? [...new Set(state.run)].flatMap((id) => store.byId.get(id) ?? []).slice(0, MOST_SHOWN)
    : matching().filter((run) => run.status !== "unreadable").slice(0, state.group ? 4 * NEWEST : NEWEST);
  // A run keeps the colour of its age when others come and go, unless an older one has it.
  const [slots, taken, entries] = [new Map(), new Set(), []];
  for (const run of runs.sort((a, b) => a.age - b.age)) {
    const group = groupOf(run);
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
