// The Runs tab: every run's status, results, and the settings in which the runs differ.

import { flip, pick, regroup, shown, store } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { RunTable, STATS, setDirection } from "../data/table.js";
import { scatter } from "../drawing/scatter.js";
import { check, choice, search, tab } from "../widgets/controls.js";
import { field, h, refill, setOptions, setText } from "../widgets/dom.js";
import { ago, count, date, plural } from "../widgets/format.js";
import { Rows } from "../widgets/rows.js";
import {
  action,
  actions,
  doubts,
  flags,
  limitNote,
  only,
  status,
  tags,
  tick,
} from "../widgets/sidebar.js";

const TOP = 3;
const DIRECTIONS = [
  ["", "As set in Values"],
  ["min", "Lowest is best"],
  ["max", "Highest is best"],
  ["last", "Last value"],
];

/** A column of a run's own `key`. `text` is given only the runs that have a value. */
function own(key, title, kind, text, more = {}) {
  const value = (run) => run[key];
  return { key, title, kind, value, text: (run) => (run[key] == null ? "" : text(run)), ...more };
}

const NAME = own("name", "Run", "name", (run) => run.short.table, { value: (run) => run.order });
const ONLY = own("id", "", "action", (run) => run.label, {
  content: (run) => only(`Show only ${run.label}`, run.id, [run]),
});
const STATUS = own("status", "Status", "plain", (run) => [run.status, run.health, run.damage], {
  content: (run) => [status(run), flags(run)],
});
const TAGS = own("tags", "Tags", "tags", (run) => run.tags, {
  value: (run) => run.tags.join() || null,
  content: (run) => tags(run, 3),
});
const STEP = own("step", "Step", "number", (run) => count(run.step), {
  hint: ({ failure }) => (failure ? `The last step that ended. Error ${failure.where}` : null),
});
const NOTES = own("notes", "Notes", "notes", (run) => run.notes, { hint: (run) => run.notes });
const STARTED = own("created", "Started", "muted", (run) => ago(run.created), {
  hint: (run) => run.created && date(run.created),
});

const collator = new Intl.Collator("en", { numeric: true });

/** Runs without a value come last in either direction. */
function sorted(runs, column) {
  if (!column) return runs;
  const lacks = (value) => value == null || Number.isNaN(value);
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b || 0);
  const order = (a, b) => lacks(a) - lacks(b) || (state.descending ? -1 : 1) * compare(a, b);
  return [...runs].sort((a, b) => order(column.value(a), column.value(b)));
}

function heading({ key, title, label = title, over, kind, direction, own }) {
  if (kind === "action") return h("th.action", { "aria-hidden": true });
  const isSorted = state.sort === key;
  // The first click puts the best on top.
  const descending = () => (state.sort === key ? !state.descending : direction === "max");
  const sort = () => update({ sort: key, descending: descending() });
  const order = isSorted ? (state.descending ? "descending" : "ascending") : null;
  const button = h("button", { title, "data-key": key, onclick: sort }, h("span", label));
  let subtitle = over && h("small", over);
  if (direction) {
    const names = { "aria-label": `Direction of ${title}`, "data-key": `direction ${key}` };
    const menu = h("select", { ...names, onchange: () => setDirection(title, menu.value) });
    setOptions(menu, DIRECTIONS, own ?? "");
    subtitle = h(own ? ".direction.own" : ".direction", subtitle, menu);
  }
  return h(`th.${kind}`, { scope: "col", "aria-sort": order }, subtitle, button);
}

export function runsTab() {
  const [head, body] = [h("thead"), h("tbody")];
  const [summary, note] = [h("span.count"), h("span.remark", { role: "status" })];
  const scroller = h(".scroll.sheet", h("table.runs", head, body));
  const [stat, doubt, plot] = [choice("stat"), doubts(), scatter(choose)];
  const table = new RunTable(render);
  let [columns, listed, colors] = [[], [], new Map()];
  let [pointing, settled, provisional] = [false, null, false];

  const controls = [
    search("find", "Filter the table", "Filter runs: name, tag=best, lr>1e-4"),
    search("columns", "Metric columns", "Metric columns: regex, margin:max"),
    field("Values", stat),
    check("scatter", "Scatter"),
    doubt.element,
  ];
  const top = action(`Top ${TOP}`, "Show only the first rows, each as its own line", () => {
    const first = listed.slice(0, TOP);
    regroup([]);
    pick(first);
  });
  const bar = h(
    ".bar",
    summary,
    top,
    actions(() => listed),
    note,
  );
  const element = tab(controls, [plot.element, bar, scroller]);

  /** The newest runs are scattered over a sorted table, so a first tick replaces them. */
  function choose(run) {
    (provisional ? pick : flip)([run]);
  }

  function cell(run, { key, kind, hint, fault, unset, text, content = text }) {
    if (key !== "name") {
      const marks = { "data-fault": fault?.(run), "data-unset": unset?.(run) };
      return h(`td.${kind}`, { title: hint?.(run), ...marks }, content(run));
    }
    const color = colors.get(run.id);
    const box = tick(`Show ${run.label}`, run.id, !provisional && color, () => choose(run));
    if (provisional && color) box.style.borderColor = color;
    const label = h(
      "label.who",
      { title: run.path },
      box,
      h("span", { title: run.label }, text(run)),
    );
    return h("th", { scope: "row" }, label);
  }
  const cells = (run) => columns.map((column) => cell(run, column));
  const rows = new Rows(scroller, body, 36, (run) => h("tr", cells(run)));

  body.addEventListener("pointerenter", () => (pointing = true));
  body.addEventListener("pointerleave", () => {
    pointing = false;
    render();
  });
  body.addEventListener("focusout", () => setTimeout(render));

  /** Once all values have come, the rows keep their order while the user is among them. */
  function arrange() {
    const by = columns.find(({ key }) => key === state.sort);
    const fresh = sorted(store.matching, by);
    const wish = JSON.stringify([by?.key, by?.over, state.descending, store.find]);
    const held = settled === wish && (pointing || body.querySelector(":focus-visible"));
    const places = new Map(listed.map((run, i) => [run.id, i]));
    const place = (run) => places.get(run.id) ?? places.size;
    listed = held ? [...fresh].sort((a, b) => place(a) - place(b)) : fresh;
    table.refresh(listed);
    if (!held) settled = table.lacking().length ? null : wish;
    return listed.some((run, i) => run !== fresh[i]);
  }

  function describe(outOfOrder) {
    const here = listed.filter((run) => colors.has(run.id)).length;
    const which = provisional && !store.groups.size ? "The newest " : "";
    const unlisted = colors.size > here ? `, and ${count(colors.size - here)} not listed` : "";
    setText(
      summary,
      `${which}${count(here)} of ${plural(listed.length, "run")} charted${unlisted}`,
    );
    const lacking = table.lacking().length;
    const remarks = [
      table.fault,
      lacking && `Reading ${plural(lacking, "run")}…`,
      outOfOrder && "The order is held while you point at the rows.",
      store.groups.size && "The charts show the means of groups.",
      limitNote(),
      ...table.answer.notes,
    ];
    setText(note, remarks.filter(Boolean).join(" "));
    note.title = note.textContent;
  }

  function render() {
    if (element.hidden) return;
    colors = new Map(shown().map(({ run, color }) => [run.id, color]));
    const left = store.matching.some((run) => run.status !== "unreadable" && !colors.has(run.id));
    provisional = !state.picked && left;
    const [metrics, settings] = [table.metrics(), table.settings()];
    const ifUsed = (column) => (store.matching.some(column.value) ? [column] : []);
    const facts = [NAME, ONLY, STATUS, ...ifUsed(TAGS), STEP];
    columns = [facts, metrics, settings, ifUsed(NOTES), STARTED].flat();
    describe(arrange());
    const headKey = JSON.stringify([columns, state.sort, state.descending]);
    if (headKey !== head.key) refill(head, h("tr", columns.map(heading)));
    head.key = headKey;
    rows.set(listed, (run) => [
      [run.id, colors.get(run.id), provisional],
      columns.map((column) => [column.text(run), column.hint?.(run)]),
    ]);
    doubt.render();
    setOptions(stat, Object.entries(STATS), state.stat);
    plot.render({ runs: store.matching, colors, metrics, settings });
  }

  return { element, render };
}
