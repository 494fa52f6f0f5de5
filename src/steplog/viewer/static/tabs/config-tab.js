// The Config tab: the shown runs' settings side by side, what else differs between two runs, and
// what happened to each run.

import { get, serial } from "../data/api.js";
import { catalog } from "../data/catalog.js";
import { shown, store } from "../data/runs.js";
import { state } from "../data/state.js";
import { check, noRuns, search, tab } from "../widgets/controls.js";
import { fill, h, who } from "../widgets/dom.js";
import { count, date, plural } from "../widgets/format.js";
import { flags, status, tags } from "../widgets/sidebar.js";
import { runDiff } from "./run-diff.js";

const MOST_EVENTS = 20;

/** The rows above the settings, for what is said of a run and is not in its config. */
function remarks(runs) {
  const row = (title, content) =>
    h(
      "tr.remarks",
      h("th", { scope: "row" }, title),
      runs.map((run) => h("td", content(run))),
    );
  return [
    runs.some((run) => run.tags.length) && row("Tags", (run) => tags(run)),
    runs.some((run) => run.notes) && row("Notes", (run) => run.notes),
  ];
}

/** The last argument is the answer of api/settings for these entries. */
function settings(entries, { total, count: found, empty, rows, error }) {
  if (error) return h("p.fault", error);
  const call = h("code", "sl.Run(config=...)");
  const none = state.key
    ? `None of ${plural(total, "setting")} passes the filter.`
    : `There is no difference in ${plural(total, "setting")}.`;
  const cut = `The first ${count(rows.length)} of ${count(found)}. Filter to see the others.`;
  const note = total
    ? (!found && none) || (rows.length < found && cut)
    : ["These runs have no config. Pass one as ", call, "."];
  const headings = entries.map((entry, i) =>
    h("th", { scope: "col" }, who(entry), empty[i] && h("small", "no config")),
  );
  const cell = (text) => h("td", { "data-unset": text === null }, text ?? "unset");
  const lines = rows.map(({ key, differs, values }) =>
    h(differs ? "tr.differs" : "tr", h("th", { scope: "row" }, key), values.map(cell)),
  );
  const head = h("thead", h("tr", h("th", "Setting"), headings));
  const body = h("tbody", remarks(entries.map(({ run }) => run)), lines);
  return [note && h("p.muted", note), body.rows.length > 0 && h("table.config", head, body)];
}

function history(entry) {
  const { run } = entry;
  const { attempts = [], events = [], fork } = catalog.marks.get(run.id) ?? {};
  const attempt = (a) =>
    [
      a.created && date(a.created),
      a.attached?.name && `as ${a.attached.name}`,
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
  const attached = attempts.filter((a) => a.attached);
  const listed = attached.map((a) => h("p", `Attempt ${a.number}: ${attempt(a)}`));
  const item = (term, ...content) => [h("dt", term), h("dd", content)];
  return h(
    ".panel.history",
    h("h3", who(entry), status(run), flags(run)),
    h(
      "dl",
      item("Path", run.path),
      fork && item("Forked from", `${fork.path}, at step ${count(fork.step)}`),
      attempts.map((a) => !a.attached && !a.inherited && item(`Attempt ${a.number}`, attempt(a))),
      attached.length > 0 &&
        item("Attached", h("details", h("summary", plural(attached.length, "attempt")), listed)),
      events.length > MOST_EVENTS &&
        item("Health", `The last ${MOST_EVENTS} of ${count(events.length)} events:`),
      events.slice(-MOST_EVENTS).map((event) => item(event.kind, event.message, stacks(event))),
      run.damage.map((text) => item("Damage", text)),
      run.status === "unreadable" && item("Error", h("pre.fault", run.error)),
    ),
  );
}

/** All that the history of a run shows. */
function looks({ run, color }) {
  const { attempts, events, fork } = catalog.marks.get(run.id) ?? {};
  const facts = [run.id, run.short.brief, run.status, run.health, run.damage, fork?.step];
  return [facts, color, attempts?.map((attempt) => attempt.status), events?.at(-1)?.time];
}

export function configTab() {
  const [table, past] = [h(".settings"), h(".past")];
  const controls = [search("key", "Filter settings"), check("differing", "Only differences")];
  const diff = runDiff();
  let asked;

  // A live run must not undo a selection of text or close an open stack.
  function redraw(element, looks, content) {
    const key = JSON.stringify(looks);
    if (key !== element.key) fill(element, content());
    element.key = key;
  }

  const compare = serial(async () => {
    const entries = shown();
    const run = entries.map((entry) => entry.run.id);
    const query = { run, key: state.key, differing: +state.differing };
    const heads = entries.map(({ run, color }) => [run.short.brief, color, run.tags, run.notes]);
    const question = JSON.stringify([query, heads, store.roster, store.epoch]);
    if (question === asked) return;
    asked = question;
    const answer = await get("settings", query).catch((error) => ({ error: error.message }));
    redraw(table, [run, heads, answer, !state.key], () =>
      run.length ? [h("h2", "Settings"), settings(entries, answer)] : noRuns(),
    );
    past.hidden = !run.length;
  });

  past.hidden = true; // Until the table above it has come.
  return {
    element: tab([...controls, diff.link], h(".scroll.page", table, diff.element, past)),
    render() {
      const entries = shown();
      compare();
      diff.render();
      redraw(past, entries.map(looks), () => [
        h("h2", "Attempts and health"),
        entries.map(history),
      ]);
    },
  };
}
