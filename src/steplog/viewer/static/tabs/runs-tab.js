// The Runs tab: every run's status, results, and the settings in which the runs differ.

import { get, serial } from "../data/api.js";
import { scalars, shortName } from "../data/catalog.js";
import { differingKeys, settingOf, shown, stamp, store } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { choice, search, tab } from "../widgets/controls.js";
import { field, h, matcher, refill, setOptions } from "../widgets/dom.js";
import { ago, compare, count, date, exact, plural, setting, short } from "../widgets/format.js";
import { Rows } from "../widgets/rows.js";
import { doubts, flags, status, tick } from "../widgets/sidebar.js";

const MOST_METRICS = 12;
const MOST_SETTINGS = 40;
const BATCH = 50;
const STATS = { last: "Last", best: "Best", min: "Lowest", max: "Highest" };
const HEADING_LETTERS = 30;

/** A column of a run's own `key`. `text` is given only the runs that have a value. */
function own(key, title, kind, text) {
  const value = (run) => run[key];
  return { key, title, kind, value, text: (run) => (run[key] == null ? "" : text(run)) };
}

const FIRST_COLUMNS = [
  { ...own("name", "Run", "name", (run) => run.short.table), value: (run) => run.label },
  own("status", "Status", "plain", (run) => run.status),
  own("step", "Step", "number", (run) => count(run.step)),
];
const STARTED = {
  ...own("created", "Started", "muted", (run) => ago(run.created)),
  hint: (run) => run.created && date(run.created),
};

/** The pattern for the metric columns, and what it asks for by endings such as `margin:max`. */
function askedColumns(names) {
  const best = [];
  const pattern = state.columns.replace(/([^|]+):(min|max)(?=\||$)/g, (whole, part, direction) => {
    if (names.some((name) => name.endsWith(whole))) return whole;
    const matched = names.filter(matcher(part)).slice(0, MOST_METRICS);
    best.push(...matched.map((name) => `${name}:${direction}`));
    return part;
  });
  return { names: names.filter(matcher(pattern)).slice(0, MOST_METRICS), best };
}

function metricColumns() {
  const names = scalars();
  if (state.columns) return askedColumns(names);
  const logged = names.filter((name) => !name.startsWith("system/"));
  const results = logged.filter(matcher("loss|acc|perplex|reward|score"));
  const chosen = new Set([
    ...names.filter((name) => state.pin.includes(name)),
    ...(results.length ? results : logged).slice(0, 4),
  ]);
  return { names: [...chosen].slice(0, MOST_METRICS), best: [] };
}

export function runsTab() {
  const [head, body, note] = [h("thead"), h("tbody"), h("span.muted.push")];
  const scroller = h(".scroll.sheet", h("table.runs", head, body));
  const [stat, doubt] = [choice("stat"), doubts()];
  const controls = [
    search("find", "Filter the table", "Filter runs: name, status, lr>1e-4"),
    search("columns", "Metric columns", "Metric columns: regex, margin:max"),
    field("Values", stat),
    note,
    doubt.element,
  ];
  const element = tab(controls, scroller);
  const summaries = new Map();
  let [columns, listed, colors, directions] = [[], [], new Map(), new Map()];
  let [metrics, fault] = [null, ""];

  function cell(run, { key, kind, hint, fault, text }) {
    const content = key === "status" ? [status(run), flags(run)] : text(run);
    if (key !== "name")
      return h(`td.${kind}`, { title: hint?.(run), "data-fault": fault?.(run) }, content);
    const label = [tick(run, colors.get(run.id)), h("span", { title: run.label }, content)];
    return h("th", { scope: "row" }, h("label.who", { title: run.path }, label));
  }
  const cells = (run) => columns.map((column) => cell(run, column));
  const rows = new Rows(scroller, body, 36, (run) => h("tr", cells(run)));

  // Summaries come in batches from the top of the table, and again only for runs that changed.
  const load = serial(async () => {
    const wanted = JSON.stringify(metrics);
    const stale = listed
      .filter((run) => summaries.get(run.id)?.key !== wanted + stamp(run))
      .slice(0, BATCH);
    if (!stale.length || !metrics.names.length || element.hidden) return;
    const keys = stale.map((run) => wanted + stamp(run));
    fault = "";
    const query = { name: metrics.names, best: metrics.best, run: stale.map((run) => run.id) };
    const answer = await get("summary", query).catch((error) => {
      fault = error.message;
    });
    directions = new Map(Object.entries(answer?.directions ?? {}));
    stale.forEach(({ id }, i) =>
      summaries.set(id, { key: keys[i], values: new Map(Object.entries(answer?.runs[id] ?? {})) }),
    );
    render();
  });

  function metric(name) {
    const which = Object.hasOwn(STATS, state.stat) ? state.stat : "last";
    const entry = (run) => summaries.get(run.id)?.values.get(name);
    const value = (run) => (entry(run)?.[which] == null ? undefined : Number(entry(run)[which]));
    const step = (run) => entry(run)[which === "last" ? "step" : `${which}_step`];
    return {
      key: `metric:${name}`,
      title: name,
      label: shortName(name, HEADING_LETTERS),
      over: which === "best" ? (directions.get(name) ?? which) : which,
      kind: "number",
      value,
      fault: (run) => !Number.isFinite(value(run) ?? 0),
      text: (run) => (value(run) === undefined ? "" : short(value(run))),
      hint: (run) =>
        value(run) === undefined ? null : `${exact(value(run))} at step ${count(step(run))}`,
    };
  }

  function config(key) {
    const value = (run) => settingOf(run, key);
    const text = (run) => setting(value(run));
    const kind = "setting";
    return { key: `config:${key}`, title: key, over: "config", kind, value, text, hint: text };
  }

  function heading({ key, title, label = title, over, kind }) {
    const sorted = state.sort === key;
    const sort = () => update({ sort: key, descending: sorted && !state.descending });
    const order = sorted ? (state.descending ? "descending" : "ascending") : null;
    const text = [over && h("small", over), h("span", label)];
    const button = h("button", { title, "data-key": key, onclick: sort }, text);
    return h(`th.${kind}`, { scope: "col", "aria-sort": order }, button);
  }

  function render() {
    listed = [...store.matching];
    metrics = metricColumns();
    doubt.render();
    colors = new Map(shown().map(({ run, color }) => [run.id, color]));
    const settings = differingKeys(listed);
    const differing = settings.slice(0, MOST_SETTINGS).map(config);
    columns = [...FIRST_COLUMNS, ...metrics.names.map(metric), ...differing, STARTED];
    const by = columns.find(({ key }) => key === state.sort);
    // Runs without a value come last in either direction.
    const lacks = (value) => value == null || Number.isNaN(value);
    const order = (a, b) => lacks(a) - lacks(b) || (state.descending ? -1 : 1) * compare(a, b);
    if (by) listed.sort((a, b) => order(by.value(a), by.value(b)));
    const headKey = JSON.stringify([columns, state.sort, state.descending]);
    if (headKey !== head.key) refill(head, h("tr", columns.map(heading)));
    head.key = headKey;
    rows.set(listed, (run) => [
      run.id,
      colors.get(run.id),
      run.health,
      run.damage,
      columns.map((column) => column.text(run)),
    ]);
    setOptions(stat, Object.entries(STATS), state.stat);
    const cut = `, the first ${MOST_SETTINGS} of ${count(settings.length)} differing settings`;
    note.textContent =
      fault || plural(listed.length, "run") + (settings.length > MOST_SETTINGS ? cut : "");
    load();
  }

  return { element, render };
}
