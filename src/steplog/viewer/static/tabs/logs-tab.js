// The Logs tab: one run's lines, at a step or following the end.

import { serial } from "../data/api.js";
import { LogWindow } from "../data/log-window.js";
import { shown, stamp, store } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { bound, check, choice, noRuns, search, tab } from "../widgets/controls.js";
import { empty, field, fill, h, setOptions, setText } from "../widgets/dom.js";
import { clock, count, date } from "../widgets/format.js";
import { loadStyles } from "../widgets/styles.js";

await loadStyles("logs");

const FOLLOWED_AT_ONCE = 1000;
const NO_STEP = { step: "", attempt: "" };
const LEVELS = [
  ["", "All"],
  ["INFO", "Info and up"],
  ["WARNING", "Warning and up"],
  ["ERROR", "Error and up"],
];

/** The tab keeps its run while new ones come, and leaves it once it is unticked or filtered out. */
function chooseRun() {
  const runs = shown().map(({ run }) => run);
  const held = store.byId.get(state.logs);
  if (held && (state.picked ? runs.includes(held) : held.passed)) return held;
  // A run that is not known may be one that is being made anew.
  if (runs.length && (held || !state.logs))
    update({ logs: runs[0].id, ...(held && NO_STEP) }, { quiet: true });
  return runs[0];
}

function highlighted(text, sought) {
  if (!sought) return text;
  const pattern = new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, i) => (i % 2 ? h("mark", part) : part));
}

function row(line, focus) {
  const ranks = line.ranks.length > 1 ? `${line.ranks.length} ranks` : `rank ${line.rank}`;
  const source = [`attempt ${line.attempt}`, `rank ${line.ranks.join(", ") || line.rank}`];
  const element = h(
    ".line",
    { "data-level": line.level },
    h("time", { title: date(line.time) }, clock(line.time)),
    h("span.step", line.shown_step == null ? "" : count(line.shown_step)),
    h(
      "span.source",
      { title: [line.side_job ?? [], source].flat().join(", ") },
      line.side_job ?? ranks,
    ),
    h("span.level", { title: line.logger }, line.kind),
    h("span.message", highlighted(line.message, state.search)),
    line.abandoned && h("span.tag", { title: "A later attempt hides this step" }, "abandoned"),
  );
  element.classList.toggle("abandoned", line.abandoned);
  element.classList.toggle("focus", line === focus);
  const isSought = line.attempt === focus?.attempt && line.shown_step === focus.shown_step;
  element.classList.toggle("sought", isSought);
  return element;
}

/** Gives `list` the window's rows, and leaves those that it has, with any selection of text. */
function draw(list, rows, log) {
  const { lines, pages } = log;
  const focus = lines.find((line) => line.id === log.focus);
  const beginnings = Object.assign({}, ...pages.map((page) => page.beginnings));
  for (const line of lines) if (!rows.has(line)) rows.set(line, row(line, focus));
  const kept = new Set(lines.map((line) => rows.get(line)));
  for (const element of [...list.children]) if (!kept.has(element)) element.remove();
  let [next, attempt] = [list.firstElementChild, null];
  for (const line of lines) {
    const element = rows.get(line);
    if (element === next) next = next.nextElementSibling;
    else list.insertBefore(element, next);
    if (line.side_job) continue;
    if (attempt !== null && line.attempt > attempt)
      element.dataset.begins = beginnings[line.attempt];
    attempt = Math.max(attempt, line.attempt);
  }
  return focus;
}

const noLines = ({ level, rank, search }) =>
  level || rank || search
    ? empty("No line matches", h("p", "Try another search, level or rank."))
    : empty(
        "No text yet",
        h("p", "Lines from ", h("code", "sl.log"), " and from Python's logging appear here."),
      );

export function logsTab() {
  const [runChoice, level] = [choice("logs", NO_STEP, { class: "labels" }), choice("level")];
  const more = (label, move) => h("button.more", { hidden: true, onclick: () => ask(move) }, label);
  const [older, newer] = [more("Older lines", "older"), more("Newer lines", "newer")];
  const [list, message] = [h(".lines", { role: "log" }), h("div")];
  const scroller = h(".scroll.log", { tabindex: 0, "aria-label": "Log lines", onscroll: scrolled });
  scroller.append(older, list, message, newer);
  const number = (key, more) => bound(key, { type: "number", min: 0, class: "narrow", ...more });
  const [follow, step] = [check("follow", "Follow"), number("step")];
  follow.addEventListener("input", ({ target }) => target.checked && update(NO_STEP));
  step.addEventListener("input", () => update({ follow: false, attempt: "" }));
  const missed = h("span.muted", { role: "status", hidden: true });
  const controls = [
    field("Run", runChoice),
    search("search", "Search the logs", "Search"),
    field("Level", level),
    field("Rank", number("rank", { placeholder: "all" })),
    field("Step", step),
    follow,
    missed,
  ];
  const element = tab(controls, scroller);
  const rows = new WeakMap();
  let [run, log, asked, seen, wanted, lastTop] = [null, null, null, null, null, 0];

  function ask(move) {
    wanted = move;
    load();
  }

  function scrolled() {
    const left = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (state.follow && scroller.scrollTop < lastTop && left > 40)
      update({ follow: false }, { quiet: true });
    lastTop = scroller.scrollTop;
  }

  function clear(why) {
    log = null;
    list.replaceChildren();
    older.hidden = newer.hidden = missed.hidden = true;
    fill(message, why);
  }

  /** Brings the window up to date. Says how it has moved, if it may have. */
  async function advance() {
    const filter = { level: state.level, rank: state.rank, search: state.search };
    const place = { at: state.step, attempt: state.attempt };
    // `created` counts, as a folder may be made anew.
    const key = JSON.stringify([run.id, filter, place, store.epoch, run.created]);
    const [move, isStale] = [wanted, seen !== stamp(run)];
    [wanted, seen] = [null, stamp(run)];
    // Following starts again from the end, if the window has moved back or the log has outrun it.
    const isBehind = state.follow && !state.step && !move && log?.hasNewer;
    if (key !== asked || isBehind || (!log && isStale)) {
      [asked, log] = [key, new LogWindow({ run: run.id, ...filter })];
      await log.open(place);
      return "open";
    }
    if (!log || !(move || isStale)) return null;
    if (move) await log[move]();
    else await (state.follow ? log.newer(FOLLOWED_AT_ONCE) : log.peek());
    return move ?? "newer";
  }

  const load = serial(async () => {
    if (!run) {
      asked = null;
      return clear(noRuns());
    }
    let move;
    try {
      move = await advance();
    } catch (error) {
      return clear(empty("The logs could not be read", h("p", error.message)));
    }
    if (!move) return;
    const anchor = list.firstElementChild;
    const focus = draw(list, rows, log);
    const found = list.childElementCount > 0;
    [older.hidden, newer.hidden] = [!log.hasOlder, !log.hasNewer];
    fill(message, !found && !log.hasOlder && noLines(state));
    const isMissed = focus && focus.shown_step !== +state.step;
    setText(
      missed,
      isMissed ? `No line in step ${count(+state.step)}. The nearest is marked.` : "",
    );
    if (move === "older") anchor?.scrollIntoView({ block: "center" });
    else if (move === "open" && focus) rows.get(focus).scrollIntoView({ block: "center" });
    else if (move === "open" || state.follow) scroller.scrollTop = scroller.scrollHeight;
    // A search through a long log comes back in parts, some of them empty.
    if (!found && log.hasOlder && !element.hidden) ask("older");
    else if (move === "newer" && state.follow && log.hasNewer) load();
  });

  return {
    element,
    render() {
      run = chooseRun();
      const runs = new Set([...shown().map((entry) => entry.run), run].filter(Boolean));
      setOptions(
        runChoice,
        [...runs].map(({ id, short }) => [id, short.brief]),
        run?.id,
      );
      setOptions(level, LEVELS, state.level);
      load();
    },
  };
}
