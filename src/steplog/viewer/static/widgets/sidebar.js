// The list of runs beside every tab. It is also the charts' legend.

import { h, debounce, letters, field, refill, setOptions, setText } from "./dom.js";
import { ago, count, plural } from "./format.js";
import { Rows } from "./rows.js";
import { MOST_SHOWN, flip, pick, room, shown, store } from "../data/runs.js";
import { bound, state, update } from "../data/state.js";

const ROW_MARGINS = 56; // In pixels, beside a run's name.

export const status = (run) =>
  h(`span.status.${run.status}`, { title: run.error?.trim().split("\n").at(-1) }, run.status);

/** What stands beside the status. */
export const flags = (run) => [
  run.health && h("span.status.lost", {}, run.health),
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
  const scroller = h(".scroll", {}, list);
  const summary = h(".selection");
  const group = h("select", { onchange: () => update({ group: group.value }) });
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
  const rows = new Rows(scroller, list, 46, (run) =>
    h(
      entries.has(run.id) ? "div.run.on" : "div.run",
      {},
      h(
        "label",
        { title: run.path },
        tick(run, entries.get(run.id)?.color),
        h(
          "span.text",
          {},
          h("span.name", { title: run.label }, run.short.list),
          h(
            "span.detail",
            {},
            run.status !== "finished" && status(run),
            flags(run),
            h("span", { title: run.group }, detail(run)),
          ),
        ),
      ),
      h(
        "button.link.only",
        {
          "aria-label": `Show only ${run.label}`,
          "data-key": `only ${run.id}`,
          onclick: () => pick([run.id]),
        },
        "only",
      ),
    ),
  );

  const action = (label, title, onclick) => h("button.link", { title, onclick }, label);
  const actions = [
    action("All", `Show the listed runs, at most ${MOST_SHOWN}`, () =>
      pick(store.matching.map((run) => run.id)),
    ),
    action("None", "Show no run", () => pick([])),
    action("Newest", "Always show the newest runs", () => update({ picked: false, run: [] })),
  ];
  const element = h(
    "aside",
    { "aria-label": "Runs" },
    h(
      ".controls",
      {},
      bound("find", {
        type: "search",
        placeholder: "Filter runs: name, lr>1e-4",
        "aria-label": "Filter runs",
      }),
      doubt.element,
      field("Group", group),
      h(".bar", {}, summary, actions),
    ),
    scroller,
  );
  new ResizeObserver(
    debounce(() => {
      if (element.hidden) return;
      room.list = letters(element.offsetWidth - ROW_MARGINS);
      resized();
    }, 100),
  ).observe(element);

  return {
    element,
    render() {
      entries = new Map(shown().map((entry) => [entry.run.id, entry]));
      doubt.render();
      const keys = new Set([
        ...store.differing.slice(0, 200),
        ...(state.group.startsWith("key:") ? [state.group.slice(4)] : []),
      ]);
      setOptions(
        group,
        [
          ["", "No groups"],
          ["seeds", "Seeds of one config"],
          ...[...keys].map((key) => [`key:${key}`, key]),
        ],
        state.group,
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
