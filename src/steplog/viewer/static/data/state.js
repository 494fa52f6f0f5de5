// Everything that the user chose, kept in the URL's fragment: a link or a reload gives the same
// view. A value at its default is left out, and one that cannot be read falls back to it.

const DEFAULTS = {
  tab: "charts",
  theme: "",
  // Runs. Until `picked` is set, the newest are shown.
  picked: false,
  run: [],
  find: "",
  group: "",
  sort: "",
  descending: false,
  stat: "last",
  columns: "",
  // Charts.
  filter: "",
  media: "",
  at: "",
  x: "step",
  smooth: 0.3,
  band: true,
  hidden: false,
  zoom: [],
  pin: [],
  log: [],
  wide: [],
  toggled: [],
  // Logs.
  of: "",
  level: "",
  rank: "",
  search: "",
  step: "",
  follow: true,
  // Config.
  key: "",
  differing: false,
};

export const state = {};
const listeners = [];

function read() {
  const params = new URLSearchParams(location.hash.slice(1));
  const found = {};
  for (const [key, fallback] of Object.entries(DEFAULTS)) {
    const text = params.get(key);
    if (Array.isArray(fallback)) found[key] = params.getAll(key);
    else if (text === null) found[key] = fallback;
    else if (typeof fallback === "boolean") found[key] = text === "1";
    else if (typeof fallback === "number") found[key] = Number.isFinite(+text) ? +text : fallback;
    else found[key] = text;
  }
  const zoom = found.zoom.map(Number);
  found.zoom = zoom.length === 2 && zoom.every(Number.isFinite) && zoom[0] < zoom[1] ? zoom : [];
  found.smooth = Math.min(Math.max(found.smooth, 0), 1);
  return found;
}

function url() {
  const params = new URLSearchParams();
  for (const [key, value] of Object.entries(state)) {
    if (Array.isArray(value)) for (const item of value) params.append(key, item);
    else if (value !== DEFAULTS[key]) params.set(key, typeof value === "boolean" ? +value : value);
  }
  const fragment = params.toString().replaceAll("%2F", "/");
  return location.pathname + location.search + (fragment && `#${fragment}`);
}

function apply(changes) {
  const keys = Object.keys(changes).filter(
    (k) => JSON.stringify(changes[k]) !== JSON.stringify(state[k]),
  );
  for (const key of keys) state[key] = changes[key];
  return keys;
}

const announce = (keys) => keys.length && listeners.forEach((listener) => listener(keys));

/** Changes the state. With `remember`, the browser's Back button undoes the change. */
export function update(changes, { remember = false } = {}) {
  const keys = apply(changes);
  if (keys.length) history[remember ? "pushState" : "replaceState"](null, "", url());
  announce(keys);
}

export function toggle(key, item) {
  const items = state[key];
  update({
    [key]: items.includes(item) ? items.filter((other) => other !== item) : [...items, item],
  });
}

export const onState = (listener) => listeners.push(listener);

apply(read());
addEventListener("popstate", () => announce(apply(read())));
