// The Config tab: the shown runs' settings side by side, and what happened to each run.

import { catalog } from "../data/catalog.js";
import { h, check, empty, fill, matcher, swatch } from "../widgets/dom.js";
import { compare, count, date, plural, setting } from "../widgets/format.js";
import { differingKeys, settingOf, shown } from "../data/runs.js";
import { flags, status } from "../widgets/sidebar.js";
import { bound, state } from "../data/state.js";

const MOST_KEYS = 1000;
const MOST_EVENTS = 20;

const who = ({ run, color }) =>
  h(
    "span.who",
    { title: run.path },
    swatch(color),
    h("span", { title: run.label }, run.short.brief),
  );

function settings(entries) {
  const runs = entries.map(({ run }) => run);
  const differing = new Set(differingKeys(runs));
  const all = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const keys = all
    .filter(matcher(state.key))
    .filter((key) => !state.differing || differing.has(key))
    .sort((a, b) => differing.has(b) - differing.has(a) || compare(a, b));
  if (!all.length)
    return h(
      "p.muted",
      {},
      "These runs have no config. Pass one as ",
      h("code", {}, "sl.Run(config=...)"),
      ".",
    );
  if (!keys.length)
    return h("p.muted", {}, `None of ${plural(all.length, "setting")} passes the filter.`);
  return h(
    ".panel",
    {},
    h(
      "table.config",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          h("th", {}, "Setting"),
          entries.map((entry) => h("th", { scope: "col" }, who(entry))),
        ),
      ),
      h(
        "tbody",
        {},
        keys.slice(0, MOST_KEYS).map((key) =>
          h(
            differing.has(key) ? "tr.differs" : "tr",
            {},
            h("th", { scope: "row" }, key),
            runs.map((run) => h("td", {}, setting(settingOf(run, key)))),
          ),
        ),
      ),
      keys.length > MOST_KEYS &&
        h(
          "caption",
          {},
          `The first ${count(MOST_KEYS)} of ${count(keys.length)}. Filter to see the others.`,
        ),
    ),
  );
}

function history(entry) {
  const { run } = entry;
  const { attempts = [], events = [] } = catalog.marks.get(run.id) ?? {};
  const attempt = (a) =>
    [
      a.created && date(a.created),
      a.status,
      a.start_step > 0 && `from step ${count(a.start_step)}`,
      plural(a.world_size, "rank"),
      a.host,
      a.git_commit?.slice(0, 10),
      ...Object.entries(a.dropped).map(([what, n]) => `dropped ${count(n)} ${what}`),
    ]
      .filter(Boolean)
      .join(" · ");
  const stacks = (event) =>
    Object.entries(event.stacks).map(([rank, text]) =>
      h("details", {}, h("summary", {}, `Stack of rank ${rank}`), h("pre", {}, text)),
    );
  const item = (term, ...content) => [h("dt", {}, term), h("dd", {}, content)];
  return h(
    ".panel.history",
    {},
    h("h3", {}, who(entry), status(run), flags(run)),
    h(
      "dl",
      {},
      item("Path", run.path),
      attempts.map((a) => item(`Attempt ${a.number}`, attempt(a))),
      events.length > MOST_EVENTS &&
        item("Health", `The last ${MOST_EVENTS} of ${count(events.length)} events:`),
      events.slice(-MOST_EVENTS).map((event) => item(event.kind, event.message, stacks(event))),
      run.damage.map((text) => item("Damage", text)),
      run.error && item("Error", h("pre.fault", {}, run.error)),
    ),
  );
}

export function configTab() {
  const content = h(".scroll.page");
  const element = h(
    ".tab",
    {},
    h(
      ".toolbar",
      {},
      bound("key", {
        type: "search",
        class: "grow",
        placeholder: "Filter settings (regex)",
        "aria-label": "Filter settings",
      }),
      check("Only differences", bound("differing", { type: "checkbox" })),
    ),
    content,
  );
  let drawn;
  return {
    element,
    render() {
      const entries = shown();
      // A live run must not undo a selection of text or close an open stack.
      const key = JSON.stringify([
        state.key,
        state.differing,
        entries.map(({ run, color }) => {
          const marks = catalog.marks.get(run.id);
          return [
            run.id,
            run.short.brief,
            color,
            run.status,
            run.health,
            run.config,
            run.damage,
            marks?.attempts.length,
            marks?.events.at(-1)?.time,
          ];
        }),
      ]);
      if (key === drawn) return;
      drawn = key;
      fill(
        content,
        entries.length
          ? [
              h("h2", {}, "Settings"),
              settings(entries),
              h("h2", {}, "Attempts and health"),
              entries.map(history),
            ]
          : empty("No runs are selected", h("p", {}, "Tick a run in the list.")),
      );
    },
  };
}
