// The Config tab: the shown runs' settings side by side, and what happened to each run.

import { catalog } from "../data/catalog.js";
import { differingKeys, settingOf, shown } from "../data/runs.js";
import { state } from "../data/state.js";
import { check, noRuns, search, tab } from "../widgets/controls.js";
import { fill, h, matcher, who } from "../widgets/dom.js";
import { compare, count, date, plural, setting } from "../widgets/format.js";
import { flags, status } from "../widgets/sidebar.js";

const MOST_KEYS = 1000;
const MOST_EVENTS = 20;

function settings(entries) {
  const runs = entries.map(({ run }) => run);
  const differing = new Set(differingKeys(runs));
  const all = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const keys = all
    .filter(matcher(state.key))
    .filter((key) => !state.differing || differing.has(key))
    .sort((a, b) => differing.has(b) - differing.has(a) || compare(a, b));
  const call = h("code", "sl.Run(config=...)");
  if (!all.length) return h("p.muted", "These runs have no config. Pass one as ", call, ".");
  if (!keys.length)
    return h("p.muted", `None of ${plural(all.length, "setting")} passes the filter.`);
  const headings = entries.map((entry) => h("th", { scope: "col" }, who(entry)));
  const rows = keys.slice(0, MOST_KEYS).map((key) => {
    const cells = runs.map((run) => h("td", setting(settingOf(run, key))));
    return h(differing.has(key) ? "tr.differs" : "tr", h("th", { scope: "row" }, key), cells);
  });
  const cut = `The first ${count(MOST_KEYS)} of ${count(keys.length)}. Filter to see the others.`;
  const head = h("thead", h("tr", h("th", "Setting"), headings));
  const caption = keys.length > MOST_KEYS && h("caption", cut);
  return h(".panel", h("table.config", head, h("tbody", rows), caption));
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
      h("details", h("summary", `Stack of rank ${rank}`), h("pre", text)),
    );
  const item = (term, ...content) => [h("dt", term), h("dd", content)];
  return h(
    ".panel.history",
    h("h3", who(entry), status(run), flags(run)),
    h(
      "dl",
      item("Path", run.path),
      attempts.map((a) => item(`Attempt ${a.number}`, attempt(a))),
      events.length > MOST_EVENTS &&
        item("Health", `The last ${MOST_EVENTS} of ${count(events.length)} events:`),
      events.slice(-MOST_EVENTS).map((event) => item(event.kind, event.message, stacks(event))),
      run.damage.map((text) => item("Damage", text)),
      run.error && item("Error", h("pre.fault", run.error)),
    ),
  );
}

/** All that the tab shows of a run. */
function looks({ run, color }) {
  const { attempts, events } = catalog.marks.get(run.id) ?? {};
  const facts = [run.id, run.short.brief, run.status, run.health, run.config, run.damage];
  return [facts, color, attempts?.length, events?.at(-1)?.time];
}

export function configTab() {
  const content = h(".scroll.page");
  const controls = [search("key", "Filter settings"), check("differing", "Only differences")];
  let drawn;
  return {
    element: tab(controls, content),
    render() {
      const entries = shown();
      // A live run must not undo a selection of text or close an open stack.
      const key = JSON.stringify([state.key, state.differing, entries.map(looks)]);
      if (key === drawn) return;
      drawn = key;
      if (!entries.length) return void fill(content, noRuns());
      const past = [h("h2", "Attempts and health"), entries.map(history)];
      fill(content, h("h2", "Settings"), settings(entries), past);
    },
  };
}
