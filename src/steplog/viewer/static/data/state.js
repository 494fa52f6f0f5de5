// Everything that the user chose, kept in the URL's fragment: a link or a reload gives the same
// view. A value at its default is left out, and one that cannot be read falls back to it.
//
// A change of a `step` key, such as the tab or the zoom, is a step in the browser's history. Back
// undoes it and keeps all other choices. Those are undone only by going back to the page as it was
// opened, so that Back never leaves the site straight after a change.

export const state = {};
const rules = new Map();
const listeners = [];

// What a history entry holds. `fragment` also has the keys of modules that are not loaded yet.
// Choices pass between the entries of one `visit`, and an `opened` one came from an address.
let entry = arrived();
let linked = {};

function arrived() {
  if (history.state) return history.state;
  const params = new URLSearchParams(location.hash.slice(1));
  // Older links name the run of the Logs tab with `of`, which is the Media tab's key.
  if (params.get("tab") === "logs" && params.has("of") && !params.has("logs")) {
    params.set("logs", params.get("of"));
    params.delete("of");
  }
  if (params.has("run")) params.set("picked", "1"); // A link that is typed by hand may lack it.
  return { fragment: params.toString(), visit: Math.random(), opened: true };
}

/**
 * Adds keys to `state`, each with its default: a text, a number, a boolean, or [] for a list of
 * texts. Call it as the module loads. `clean` may correct a value that was read from a link.
 */
export function declare(defaults, { step = false, clean = (value) => value } = {}) {
  for (const [key, fallback] of Object.entries(defaults)) {
    if (rules.has(key)) throw new Error(`The state already has the key "${key}".`);
    rules.set(key, { fallback, step, clean });
  }
  Object.assign(state, read(Object.keys(defaults)));
}

function read(keys) {
  const params = new URLSearchParams(entry.fragment);
  const parsed = (key, fallback) => {
    const text = params.get(key);
    if (Array.isArray(fallback)) return params.getAll(key);
    if (text === null) return fallback;
    if (typeof fallback === "boolean") return text === "1";
    if (typeof fallback === "number") return Number.isFinite(+text) ? +text : fallback;
    return text;
  };
  return Object.fromEntries(
    keys.map((key) => [key, rules.get(key).clean(parsed(key, rules.get(key).fallback))]),
  );
}

function written(values) {
  const params = new URLSearchParams(entry.fragment);
  for (const [key, value] of Object.entries(values)) {
    params.delete(key);
    if (Array.isArray(value)) for (const item of value) params.append(key, item);
    else if (value !== rules.get(key).fallback)
      params.set(key, typeof value === "boolean" ? +value : value);
  }
  return params.toString().replaceAll("%2F", "/");
}

function save(method) {
  const fragment = written(linked);
  history[method](entry, "", location.pathname + location.search + (fragment && `#${fragment}`));
}

const differs = (a, b) => JSON.stringify(a) !== JSON.stringify(b);

function apply(changes) {
  const keys = Object.keys(changes).filter((key) => differs(changes[key], state[key]));
  for (const key of keys) state[key] = changes[key];
  return keys;
}

const announce = (keys) => keys.length && listeners.forEach((listener) => listener(keys));

/** Changes the state. A change that the page makes by itself is `quiet`: it is never a step. */
export function update(changes, { quiet = false } = {}) {
  const keys = apply(changes);
  if (!keys.length) return;
  const step = keys.some((key) => rules.get(key).step);
  const push = !quiet && (step || entry.opened);
  if (push) entry = { ...entry, opened: false, visit: step ? entry.visit : Math.random() };
  entry.fragment = written(state);
  save(push ? "pushState" : "replaceState");
  announce(keys);
}

/** Puts `values` into the address alone: a copied link has them, but not this page or a reload. */
export function link(values) {
  if (!differs(values, linked)) return;
  linked = values;
  save("replaceState");
}

export function toggle(key, item) {
  const items = state[key];
  update({
    [key]: items.includes(item) ? items.filter((other) => other !== item) : [...items, item],
  });
}

/** Opens the Logs tab at the lines of `step`, in the given attempt if it is an abandoned one. */
export function showLogs(run, step, attempt = "") {
  const unfiltered = { search: "", level: "", rank: "", follow: false };
  update({ tab: "logs", logs: run.id, step: `${step}`, attempt: `${attempt}`, ...unfiltered });
}

export const onState = (listener) => listeners.push(listener);

addEventListener("popstate", () => {
  const left = entry;
  entry = arrived();
  const restored = [...rules.keys()].filter((k) => rules.get(k).step || entry.visit !== left.visit);
  const keys = apply(read(restored));
  entry.fragment = written(state);
  save("replaceState");
  announce(keys);
});

function range(texts) {
  const ends = texts.map(Number);
  return ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1] ? ends : [];
}

// The keys that several modules share. The zoom is in the units of x, so both are steps.
declare({ tab: "charts", x: "step" }, { step: true });
declare({ zoom: [] }, { step: true, clean: range });
declare({ smooth: 0.3 }, { clean: (value) => Math.min(Math.max(value, 0), 1) });
declare({ theme: "" });
// Runs. Until `picked` is set, the newest are shown.
declare({ picked: false, run: [], find: "", group: [] });
declare({ sort: "", descending: false, stat: "last", columns: "" });
// Charts and media.
declare({ filter: "", media: "", of: "", at: "", band: true, hidden: false });
declare({ pin: [], log: [], wide: [], toggled: [] });
// Logs, which a chart can open.
declare({ logs: "", level: "", rank: "", search: "", step: "", attempt: "", follow: true });
// Config.
declare({ key: "", differing: false });
save("replaceState");
