// The Logs tab: a window of one run's lines, which can move either way or follow the end.

import { get, serial } from "../data/api.js";
import { shown, stamp, store } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { bound, check, choice, noRuns, search, tab } from "../widgets/controls.js";
import { empty, field, fill, h, setOptions } from "../widgets/dom.js";
import { clock, count, date } from "../widgets/format.js";

const MOST_LINES = 2000;
const LEVELS = [
  ["", "All"],
  ["INFO", "Info and up"],
  ["WARNING", "Warning and up"],
  ["ERROR", "Error and up"],
];

function highlighted(text, sought) {
  if (!sought) return text;
  const pattern = new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, i) => (i % 2 ? h("mark", part) : part));
}

function row(line, focus) {
  const ranks = line.ranks.length > 1 ? `${line.ranks.length} ranks` : `rank ${line.rank}`;
  return h(
    line.id === focus ? ".line.focus" : ".line",
    { "data-level": line.level },
    h("time", { title: date(line.time) }, clock(line.time)),
    h("span.step", line.step == null ? "" : count(line.step)),
    h("span", { title: line.ranks.join(", ") }, ranks),
    h("span.level", { title: line.logger }, line.level),
    h("span.message", highlighted(line.message, state.search)),
  );
}

export function logsTab() {
  const [runChoice, level] = [choice("logs", { step: "" }, { class: "labels" }), choice("level")];
  const page = (label, direction) =>
    h("button.more", { hidden: true, onclick: () => ask(direction) }, label);
  const [older, newer] = [page("Older lines", "before"), page("Newer lines", "after")];
  const [lines, message] = [h(".lines", { role: "log" }), h("div")];
  const scroller = h(".scroll.log", { tabindex: 0, "aria-label": "Log lines", onscroll: scrolled });
  scroller.append(older, lines, message, newer);
  const number = (key, more) => bound(key, { type: "number", min: 0, class: "narrow", ...more });
  const [follow, step] = [check("follow", "Follow"), number("step")];
  follow.addEventListener("input", ({ target }) => target.checked && update({ step: "" }));
  step.addEventListener("input", () => update({ follow: false }));
  const controls = [
    field("Run", runChoice),
    search("search", "Search the logs", "Search"),
    field("Level", level),
    field("Rank", number("rank", { placeholder: "all" })),
    field("Step", step),
    follow,
  ];
  const element = tab(controls, scroller);

  // The window is a list of pages, each with the cursors of its two ends, so either end can be cut.
  let [pages, asked, seen, wanted, lastTop] = [[], null, null, null, 0];
  const current = () => store.byId.get(state.logs || state.of) ?? shown()[0]?.run;

  function ask(direction) {
    wanted = direction;
    load();
  }

  function scrolled() {
    const left = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (state.follow && scroller.scrollTop < lastTop && left > 40) update({ follow: false });
    lastTop = scroller.scrollTop;
  }

  function add(answer, atStart) {
    const added = {
      ...answer,
      lines: null,
      rows: answer.lines.map((line) => row(line, answer.focus)),
    };
    const neighbour = atStart ? pages[0] : pages.at(-1);
    if (neighbour && !added.rows.length)
      return void Object.assign(
        neighbour,
        atStart ? { before: added.before } : { after: added.after, more: added.more },
      );
    pages[atStart ? "unshift" : "push"](added);
    lines[atStart ? "prepend" : "append"](...added.rows);
    while (lines.childElementCount > MOST_LINES && pages.length > 1) {
      for (const cut of pages[atStart ? "pop" : "shift"]().rows) cut.remove();
      if (atStart) pages.at(-1).more = true;
    }
  }

  const load = serial(async () => {
    const run = current();
    if (!run) return void fill(message, noRuns());
    const query = {
      run: run.id,
      level: state.level || null,
      rank: state.rank || null,
      search: state.search || null,
    };
    // `created` counts, as a folder may be made anew.
    const key = JSON.stringify([query, state.step, store.epoch, run.created]);
    // After the window has moved back, following starts again from the end.
    const fresh = key !== asked || (state.follow && pages.at(-1)?.more && !wanted);
    const direction = fresh
      ? null
      : (wanted ?? (seen !== stamp(run) && state.follow ? "after" : null));
    const version = stamp(run);
    wanted = null;
    try {
      if (fresh) {
        asked = key;
        const answer = await get("logs", { ...query, step: state.step || null });
        [pages, seen] = [[], version];
        lines.replaceChildren();
        add(answer, false);
      } else if (direction && pages.length) {
        const anchor = lines.firstElementChild;
        add(
          await get("logs", {
            ...query,
            [direction]: direction === "before" ? pages[0].before : pages.at(-1).after,
          }),
          direction === "before",
        );
        if (direction === "after") seen = version;
        else anchor?.scrollIntoView({ block: "center" });
      }
    } catch (error) {
      pages = [];
      lines.replaceChildren();
      older.hidden = newer.hidden = true;
      return void fill(message, empty("The logs could not be read", h("p", error.message)));
    }
    if (!pages.length) return;
    older.hidden = pages[0].before == null;
    newer.hidden = !pages.at(-1).more && (state.follow || seen === stamp(run));
    const found = lines.childElementCount > 0;
    // A search through a long log comes back in parts, some of them empty.
    if (!found && !older.hidden && !element.hidden) ask("before");
    fill(
      message,
      !found &&
        older.hidden &&
        (query.level || query.rank || query.search
          ? empty("No line matches", h("p", "Try another search, level or rank."))
          : empty(
              "No text yet",
              h("p", "Lines from ", h("code", "sl.log"), " and from Python's logging appear here."),
            )),
    );
    const focus = fresh && lines.querySelector(".focus");
    if (focus) focus.scrollIntoView({ block: "center" });
    else if (fresh || state.follow) scroller.scrollTop = scroller.scrollHeight;
  });

  return {
    element,
    render() {
      const runs = new Set([...shown().map(({ run }) => run), current()].filter(Boolean));
      setOptions(
        runChoice,
        [...runs].map((run) => [run.id, run.short.brief]),
        current()?.id,
      );
      setOptions(level, LEVELS, state.level);
      load();
    },
  };
}
