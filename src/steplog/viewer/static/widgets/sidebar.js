// The list of runs beside every tab, and below it the charts' legend.

import { groupBy } from "../data/lists.js";
import {
  chosen,
  flip,
  followNewest,
  grouping,
  MOST_LINES,
  MOST_SHOWN,
  members,
  pick,
  regroup,
  room,
  shown,
  store,
} from "../data/runs.js";
import { search } from "./controls.js";
import { debounce, field, h, letters, refill, setOptions, setText } from "./dom.js";
import { ago, count, plural } from "./format.js";
import { Rows } from "./rows.js";

// In pixels.
const ROW_MARGINS = 56; // Beside a run's name.
const SIZE_MARGIN = 28; // And beside a group's, for its number of runs.
const ROW = 46;
const LEGEND_ROW = 24;

export const status = (run) =>
  h(`span.status.${run.status}`, { title: run.error?.trim().split("\n").at(-1) }, run.status);

/** What stands beside the status. */
export const flags = (run) => [
  run.health && h("span.status.lost", run.health),
  run.damage.length > 0 && h("span.status.lost", { title: run.damage.join("\n") }, "damaged"),
];

export const tags = ({ tags }, most = tags.length) => [
  tags.slice(0, most).map((tag) => h("span.tag", { title: tag }, tag)),
  tags.length > most && h("span.tag", { title: tags.join(", ") }, `+${tags.length - most}`),
];

/** Says which terms of the filter are not understood. */
export function doubts() {
  const element = h("p.doubts.fault", { role: "status" });
  return { element, render: () => setText(element, store.doubts.join("\n")) };
}

/** A box that has the colour of its line while that is shown. */
export const tick = (label, key, color, onchange) =>
  h("input.tick", {
    type: "checkbox",
    checked: Boolean(color),
    "aria-label": label,
    "data-key": key,
    style: color ? { "--color": color } : {},
    onchange,
  });

export function only(label, key, runs) {
  const names = { "aria-label": label, "data-key": `only ${key}` };
  return h("button.link.only", { ...names, onclick: () => pick(runs) }, "only");
}

export const action = (label, title, onclick) => h("button.link", { title, onclick }, label);

/** All, None and Newest. `listed()` gives the runs in the order in which they are listed. */
export const actions = (listed) => [
  action("All", "Show the listed runs", () => pick(listed())),
  action("None", "Show no run", () => pick([])),
  action("Newest", "Always show the newest runs", followNewest),
];

/** Says what was asked for and is not shown. */
export function limitNote() {
  const { absent } = chosen();
  if (!absent.length) return "";
  const what = plural(absent.length, store.groups.size ? "whole group" : "run");
  const most = `${MOST_LINES} ${store.groups.size ? `groups and ${MOST_SHOWN} runs` : "runs"}`;
  return `${what} left out: at most ${most} are shown at once.`;
}

/** A menu for each key that the runs are grouped by, and one to add another. */
function groupMenus() {
  const element = h(".grouping");
  function menu(by, i) {
    const choose = ({ target: { value } }) => {
      const alone = i === 0 && !value.startsWith("key:");
      regroup((alone ? [value] : [...by.slice(0, i), value, ...by.slice(i + 1)]).filter(Boolean));
    };
    const select = h("select", { "data-key": i, onchange: choose });
    const keys = store.keys.map((key) => `key:${key}`).filter((key) => !by.includes(key));
    const offered = [by[i] ?? [], keys].flat().filter((one) => one.startsWith("key:"));
    const options = [
      ["", i ? "No further key" : "No groups"],
      ...(i ? [] : [["seeds", "Seeds of one config"]]),
      ...offered.map((one) => [one, one.slice(4)]),
    ];
    setOptions(select, options, by[i] ?? "");
    return options.length > 1 && field(i ? "and by" : "Group", select);
  }
  let drawn;
  function render() {
    const by = grouping();
    const key = JSON.stringify([by, store.keys]);
    if (key === drawn) return;
    drawn = key;
    const menus = Array.from({ length: by.includes("seeds") ? 1 : by.length + 1 });
    refill(
      element,
      menus.map((_, i) => menu(by, i)),
    );
  }
  return { element, render };
}

/** The charts' lines: every group, shown or not, and the shown runs that are in none. */
function legend(drawn) {
  const [list, title, unit, keys] = [h("div"), h("span"), h("span", "runs"), h("p.keys")];
  const scroller = h(".lines", list);
  const names = { role: "region", "aria-label": "Legend" };
  const element = h(".legend", names, h("h2", title, unit), keys, scroller);
  const row = ({ key, label, short, color, runs, size, partial }) => {
    const box = tick(`Draw ${label}`, key, color, () => flip(runs));
    box.indeterminate = partial;
    const name = h("span.name", { title: label, "data-room": size ? "legend" : "list" }, short);
    const content = [box, name, size && h(partial ? "span.size.partial" : "span.size", size)];
    return h(".item", h("label", content), size && only(`Draw only ${label}`, key, runs));
  };
  const rows = new Rows(scroller, list, LEGEND_ROW, row, drawn);

  function render(entries) {
    const present = groupBy(entries, (entry) => entry.group);
    const groups = [...members()].sort(([a], [b]) => store.groups.get(a) - store.groups.get(b));
    const lines = groups.map(([group, runs]) => {
      const its = present.get(group);
      const partial = its?.length < runs.length;
      const size = (partial ? `${its.length} of ` : "") + count(runs.length);
      const short = runs[0].shortGroup.legend;
      return { key: group, label: group, short, color: its?.[0].color, runs, size, partial };
    });
    const shownGroups = lines.filter((line) => line.color).length;
    for (const { run, color } of present.get(null) ?? [])
      lines.push({ key: run.id, label: run.label, short: run.short.list, color, runs: [run] });
    const heading = groups.length && `${count(shownGroups)} of ${plural(groups.length, "group")}`;
    setText(title, heading || "On the charts");
    unit.hidden = !groups.length;
    keys.title = store.by.join(", "); // A long label has only the values of these.
    setText(keys, keys.title && `by ${keys.title}`);
    scroller.style.height = `${lines.length * LEGEND_ROW}px`;
    rows.set(lines, ({ runs, ...line }) => [line, runs.map((run) => run.id)]);
  }
  return { element, render };
}

/** `resized()` is called when the room for labels has changed. */
export function sidebar(resized) {
  const list = h("div");
  const scroller = h(".scroll", { onscroll: () => showLegend() }, list);
  const [summary, limit] = [h(".selection"), h("p.limit", { role: "status" })];
  const [doubt, menus, lines] = [doubts(), groupMenus(), legend(fitLabels)];
  let entries = new Map();

  const detail = (run) =>
    [
      run.shortGroup?.list || run.failure?.where || (run.step != null && `step ${count(run.step)}`),
      run.notes || (!run.group && run.updated && run.status !== "running" && ago(run.updated)),
    ]
      .filter(Boolean)
      .join(" · ");
  function row(run) {
    const marks = [run.status !== "finished" && status(run), flags(run), tags(run, 2)];
    const title = [run.group, run.notes].filter(Boolean).join("\n");
    const below = h("span.detail", marks, h("span", { title }, detail(run)));
    const text = h("span.text", h("span.name", { title: run.label }, run.short.list), below);
    const box = tick(`Show ${run.label}`, run.id, entries.get(run.id)?.color, () => flip([run]));
    return h(
      entries.has(run.id) ? ".run.on" : ".run",
      h("label", { title: run.path }, box, text),
      only(`Show only ${run.label}`, run.id, [run]),
    );
  }
  const rows = new Rows(scroller, list, ROW, row, fitLabels);

  const find = search("find", "Filter runs", "Filter runs: name, lr>1e-4");
  const bar = h(
    ".bar",
    summary,
    actions(() => store.matching),
  );
  const controls = h(".controls", find, doubt.element, menus.element, bar);
  const element = h("aside", { "aria-label": "Runs" }, controls, scroller, lines.element, limit);

  /** The list is legend enough while it has each line in sight. */
  function showLegend() {
    const top = scroller.scrollTop;
    const bottom = top + scroller.clientHeight + lines.element.offsetHeight;
    const inSight = store.matching.slice(Math.round(top / ROW), Math.round(bottom / ROW));
    const all = inSight.filter((run) => entries.has(run.id)).length === entries.size;
    lines.element.hidden = all && !store.groups.size;
  }

  /** Capitals and some scripts are wider than `letters` reckons, and the browser cuts the end. */
  function fitLabels() {
    const before = JSON.stringify(room);
    for (const name of element.querySelectorAll(".name")) {
      const { clientWidth, scrollWidth, textContent, dataset } = name;
      if (scrollWidth <= clientWidth) continue;
      const fitting = Math.floor((textContent.length * clientWidth) / scrollWidth);
      const place = dataset.room ?? "list";
      room[place] = Math.max(8, Math.min(room[place], fitting));
    }
    if (JSON.stringify(room) !== before) resized();
  }

  const measure = () => {
    if (element.hidden) return;
    room.list = letters(element.offsetWidth - ROW_MARGINS);
    room.legend = letters(element.offsetWidth - ROW_MARGINS - SIZE_MARGIN);
    fitLabels();
    showLegend();
    resized();
  };
  new ResizeObserver(debounce(measure, 100)).observe(element);

  return {
    element,
    render() {
      entries = new Map(shown().map((entry) => [entry.run.id, entry]));
      doubt.render();
      menus.render();
      setText(summary, `${count(entries.size)} of ${plural(store.all.length, "run")}`);
      setText(limit, limitNote());
      rows.set(store.matching, (run) => [
        [run.id, run.label, run.short.list, run.status, run.health, run.damage],
        [run.tags, run.notes, detail(run), entries.get(run.id)?.color],
      ]);
      lines.render([...entries.values()]);
      showLegend();
    },
  };
}
