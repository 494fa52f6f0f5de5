// The list of runs beside every tab. It is also the charts' legend.

import { flip, grouping, MOST_SHOWN, pick, room, shown, store } from "../data/runs.js";
import { update } from "../data/state.js";
import { choice, search } from "./controls.js";
import { debounce, field, h, letters, refill, setOptions, setText } from "./dom.js";
import { ago, count, plural } from "./format.js";
import { Rows } from "./rows.js";

const ROW_MARGINS = 56; // In pixels, beside a run's name.

export const status = (run) =>
  h(`span.status.${run.status}`, { title: run.error?.trim().split("\n").at(-1) }, run.status);

/** What stands beside the status. */
export const flags = (run) => [
  run.health && h("span.status.lost", run.health),
  run.damage.length > 0 && h("span.status.lost", { title: run.damage.join("\n") }, "damaged"),
];

/** Says which terms of the filter are not understood. */
export function doubts() {
  const element = h("p.doubts.fault", { role: "status" });
  return { element, render: () => setText(element, store.doubts.join("\n")) };
}

export const tick = (run, color) =>
  h("input.tick", {
    type: "checkbox",
    checked: Boolean(color),
    "aria-label": `Show ${run.label}`,
    "data-key": run.id,
    style: color ? { "--color": color } : {},
    onchange: () => flip(run.id),
  });

/** `resized()` is called when the room for labels has changed. */
export function sidebar(resized) {
  const list = h("div");
  const scroller = h(".scroll", list);
  const summary = h(".selection");
  const group = choice("group");
  const doubt = doubts();
  let entries = new Map();

  const detail = (run) =>
    (entries.has(run.id) && run.shortGroup?.list) ||
    [
      run.step != null && `step ${count(run.step)}`,
      run.updated && run.status !== "running" && ago(run.updated),
    ]
      .filter(Boolean)
      .join(" · ");
  const rows = new Rows(scroller, list, 46, (run) => {
    const marks = [run.status !== "finished" && status(run), flags(run)];
    const below = h("span.detail", marks, h("span", { title: run.group }, detail(run)));
    const text = h("span.text", h("span.name", { title: run.label }, run.short.list), below);
    const only = { "aria-label": `Show only ${run.label}`, "data-key": `only ${run.id}` };
    return h(
      entries.has(run.id) ? ".run.on" : ".run",
      h("label", { title: run.path }, tick(run, entries.get(run.id)?.color), text),
      h("button.link.only", { ...only, onclick: () => pick([run.id]) }, "only"),
    );
  });

  const action = (label, title, onclick) => h("button.link", { title, onclick }, label);
  const actions = [
    action("All", `Show the listed runs, at most ${MOST_SHOWN}`, () =>
      pick(store.matching.map((run) => run.id)),
    ),
    action("None", "Show no run", () => pick([])),
    action("Newest", "Always show the newest runs", () => update({ picked: false, run: [] })),
  ];
  const find = search("find", "Filter runs", "Filter runs: name, lr>1e-4");
  const controls = [find, doubt.element, field("Group", group), h(".bar", summary, actions)];
  const element = h("aside", { "aria-label": "Runs" }, h(".controls", controls), scroller);
  const measure = () => {
    if (!element.hidden) room.list = letters(element.offsetWidth - ROW_MARGINS);
    resized();
  };
  new ResizeObserver(debounce(measure, 100)).observe(element);

  return {
    element,
    render() {
      entries = new Map(shown().map((entry) => [entry.run.id, entry]));
      doubt.render();
      const keys = new Set([
        ...store.differing.slice(0, 200),
        ...grouping().flatMap((by) => (by.startsWith("key:") ? by.slice(4) : [])),
      ]);
      const byKey = [...keys].map((key) => [`key:${key}`, key]);
      setOptions(
        group,
        [["", "No groups"], ["seeds", "Seeds of one config"], ...byKey],
        grouping()[0] ?? "",
      );
      refill(summary, `${count(entries.size)} of ${plural(store.all.length, "run")}`);
      summary.title =
        entries.size === MOST_SHOWN ? `At most ${MOST_SHOWN} runs are shown at once` : "";
      rows.set(store.matching, (run) => [
        run.id,
        run.label,
        run.short.list,
        run.status,
        run.health,
        run.damage,
        detail(run),
        entries.get(run.id)?.color,
      ]);
    },
  };
}
