// The Runs tab: every run's status, results, and the settings in which the runs differ.

import { get, serial } from "../data/api.js";
import { scalars, shortName } from "../data/catalog.js";
import { h, field, matcher, refill, setOptions } from "../widgets/dom.js";
import { ago, compare, count, date, exact, plural, setting, short } from "../widgets/format.js";
import { Rows } from "../widgets/rows.js";
import { differingKeys, settingOf, shown, stamp, store } from "../data/runs.js";
import { doubts, flags, status, tick } from "../widgets/sidebar.js";
import { bound, state, update } from "../data/state.js";

const MOST_METRICS = 12;
const MOST_SETTINGS = 40;
const BATCH = 50;
const STATS = { last: "Last", best: "Best", min: "Lowest", max: "Highest" };
const HEADING_LETTERS = 30;

/** The pattern for the metric columns, and what it asks for by endings such as `margin:max`. */
function askedColumns(names) {
  const best = [];
  const pattern = state.columns.replace(/([^|]+):(min|max)(?=\||$)/g, (whole, part, direction) => {
    if (names.some((name) => name.endsWith(whole))) return whole;
    best.push(
      ...names
        .filter(matcher(part))
        .slice(0, MOST_METRICS)
        .map((name) => `${name}:${direction}`),
    );
    return part;
  });
  return { names: names.filter(matcher(pattern)).slice(0, MOST_METRICS), best };
}

function metricColumns() {
  const names = scalars();
  if (state.columns) return askedColumns(names);
  const own = names.filter((name) => !name.startsWith("system/"));
  const results = own.filter(matcher("loss|acc|perplex|reward|score"));
  const chosen = new Set([
    ...names.filter((name) => state.pin.includes(name)),
    ...(results.length ? results : own).slice(0, 4),
  ]);
  return { names: [...chosen].slice(0, MOST_METRICS), best: [] };
}

export function runsTab() {
  const [head, body, note] = [h("thead"), h("tbody"), h("span.muted.push")];
  const scroller = h(".scroll.sheet", {}, h("table.runs", {}, head, body));
  const stat = h("select", { onchange: () => update({ stat: stat.value }) });
  const doubt = doubts();
  const element = h(
    ".tab",
    {},
    h(
      ".toolbar",
      {},
      bound("find", {
        type: "search",
        class: "grow",
        placeholder: "Filter runs: name, status, lr>1e-4",
        "aria-label": "Filter the table",
      }),
      bound("columns", {
        type: "search",
        class: "grow",
        placeholder: "Metric columns: regex, margin:max",
        "aria-label": "Metric columns",
      }),
      field("Values", stat),
      note,
      doubt.element,
    ),
    scroller,
  );
  const summaries = new Map();
  let [columns, colors, metrics, listed, directions, fault] = [
    [],
    new Map(),
    null,
    [],
    new Map(),
    "",
  ];

  const rows = new Rows(scroller, body, 36, (run) =>
    h(
      "tr",
      {},
      columns.map((column) =>
        column.key === "name"
          ? h(
              "th",
              { scope: "row" },
              h(
                "label.who",
                { title: run.path },
                tick(run, colors.get(run.id)),
                h("span", { title: run.label }, run.short.table),
              ),
            )
          : h(
              `td.${column.kind}`,
              { title: column.hint?.(run), "data-fault": column.fault?.(run) },
              column.key === "status" ? [status(run), flags(run)] : column.text(run),
            ),
      ),
    ),
  );

  // Summaries come in batches from the top of the table, and again only for runs that changed.
  const load = serial(async () => {
    const wanted = JSON.stringify(metrics);
    const stale = listed
      .filter((run) => summaries.get(run.id)?.key !== wanted + stamp(run))
      .slice(0, BATCH);
    if (!stale.length || !metrics.names.length || element.hidden) return;
    const keys = stale.map((run) => wanted + stamp(run));
    fault = "";
    const answer = await get("summary", {
      name: metrics.names,
      best: metrics.best,
      run: stale.map((run) => run.id),
    }).catch((error) => void (fault = error.message));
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
    const text = (run) => setting(settingOf(run, key));
    return {
      key: `config:${key}`,
      title: key,
      over: "config",
      kind: "setting",
      value: (run) => settingOf(run, key),
      text,
      hint: text,
    };
  }

  function heading({ key, title, label = title, over, kind }) {
    const sorted = state.sort === key;
    const sort = () => update({ sort: key, descending: sorted && !state.descending });
    return h(
      `th.${kind}`,
      {
        scope: "col",
        "aria-sort": sorted ? (state.descending ? "descending" : "ascending") : null,
      },
      h(
        "button",
        { title, "data-key": key, onclick: sort },
        over && h("small", {}, over),
        h("span", {}, label),
      ),
    );
  }

  function render() {
    listed = [...store.matching];
    metrics = metricColumns();
    doubt.render();
    colors = new Map(shown().map(({ run, color }) => [run.id, color]));
    const settings = differingKeys(listed);
    columns = [
      {
        key: "name",
        title: "Run",
        kind: "name",
        value: (run) => run.label,
        text: (run) => run.label,
      },
      {
        key: "status",
        title: "Status",
        kind: "plain",
        value: (run) => run.status,
        text: (run) => run.status,
      },
      {
        key: "step",
        title: "Step",
        kind: "number",
        value: (run) => run.step,
        text: (run) => (run.step == null ? "" : count(run.step)),
      },
      ...metrics.names.map(metric),
      ...settings.slice(0, MOST_SETTINGS).map(config),
      {
        key: "created",
        title: "Started",
        kind: "muted",
        value: (run) => run.created,
        text: (run) => (run.created ? ago(run.created) : ""),
        hint: (run) => run.created && date(run.created),
      },
    ];
    const by = columns.find(({ key }) => key === state.sort);
    // Runs without a value come last in either direction.
    const lacks = (value) => value == null || Number.isNaN(value);
    if (by)
      listed.sort(
        (a, b) =>
          lacks(by.value(a)) - lacks(by.value(b)) ||
          (state.descending ? -1 : 1) * compare(by.value(a), by.value(b)),
      );
    const headKey = JSON.stringify([columns, state.sort, state.descending]);
    if (headKey !== head.key) refill(head, h("tr", {}, columns.map(heading)));
    head.key = headKey;
    rows.set(listed, (run) => [
      run.id,
      colors.get(run.id),
      run.short.table,
      run.health,
      run.damage,
      columns.map((column) => column.text(run)),
    ]);
    setOptions(stat, Object.entries(STATS), state.stat);
    note.textContent =
      fault ||
      plural(listed.length, "run") +
        (settings.length > MOST_SETTINGS
          ? `, the first ${MOST_SETTINGS} of ${count(settings.length)} differing settings`
          : "");
    load();
  }

  return { element, render };
}
