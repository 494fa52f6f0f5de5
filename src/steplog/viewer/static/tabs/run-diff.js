// In the Config tab: what else differs between two runs, as `steplog diff` prints it.

import { get, serial } from "../data/api.js";
import { Pace } from "../data/pace.js";
import { shown, stamp } from "../data/runs.js";
import { fill, h, who } from "../widgets/dom.js";
import { count } from "../widgets/format.js";
import { loadStyles } from "../widgets/styles.js";

await loadStyles("diff");

const LINES = { "-": "del", "+": "ins", "@": "span.muted" };

/** The runs stand in the order of the settings above, which is B first. */
function table(rows, [first, second]) {
  const steps = rows[0].step !== null;
  const head = [steps && "First differs", steps ? "Series" : "", who(second), who(first)];
  const cell = (text) => h("td", { "data-unset": text === null }, text ?? "unset");
  const line = ({ key, a, b, step, more }) =>
    h(
      "tr",
      steps && h("td", `step ${count(step)}`),
      h("th", { scope: "row" }, key, more && h("small", more)),
      cell(b),
      cell(a),
    );
  const headings = head.map((text) => text !== false && h("th", { scope: "col" }, text));
  return h("table", h("thead", h("tr", headings)), h("tbody", rows.map(line)));
}

function file({ path, lines, note }) {
  const code = lines.map((line) => h(LINES[line[0]] ?? "span", line));
  return h("figure", h("figcaption", path), lines.length > 0 && h("pre", code), said(note));
}

/** What stands between backticks is a command. */
const said = (text) =>
  text &&
  h(
    "p.muted",
    text.split("`").map((part, i) => (i % 2 ? h("code", part) : part)),
  );

function content({ remarks, sections, error }, entries) {
  if (error) return h("p.fault", error);
  const panel = ({ title, rows, files, notes }) =>
    h(
      "section.panel",
      { "aria-label": title },
      h("h3", title),
      rows.length > 0 && table(rows, entries),
      files.map(file),
      notes.map(said),
    );
  return [remarks.map(said), sections.map(panel)];
}

/** `element` and `link`, which leads to it, show while exactly two runs do. A is the older. */
export function runDiff() {
  const element = h(".run-diff", { hidden: true });
  const onclick = () => element.scrollIntoView();
  const link = h("button.link", { hidden: true, onclick }, "Code, packages and series");
  const held = { pair: null, asked: null, answer: null, drawn: null };
  const pace = new Pace(() => element.offsetParent && ask());

  const ask = serial(async () => {
    const [b, a, ...others] = shown().map(({ run }) => run);
    if (!a || others.length) return;
    const question = JSON.stringify([a.id, b.id, stamp(a), stamp(b)]);
    if (question === held.asked || (held.answer && pace.isResting())) return;
    const { pair } = Object.assign(held, { asked: question });
    const answer = await pace.run(() =>
      get("diff", { a: a.id, b: b.id }).catch((error) => ({ error: error.message })),
    );
    if (pair === held.pair) held.answer = answer;
    draw();
  });

  function draw() {
    const entries = shown().reverse();
    element.hidden = link.hidden = entries.length !== 2;
    const pair = JSON.stringify(entries.map(({ run }) => run.id));
    if (pair !== held.pair) Object.assign(held, { pair, asked: null, answer: null });
    // A live run must not undo a selection of text.
    const looks = JSON.stringify([held.answer, entries.map((e) => [e.run.short.brief, e.color])]);
    if (element.hidden || looks === held.drawn) return;
    held.drawn = looks;
    fill(
      element,
      h("h2", "Other differences"),
      h("p.sides", h("ins", "+ B"), who(entries[1]), h("del", "− A"), who(entries[0])),
      held.answer ? content(held.answer, entries) : said("Comparing…"),
    );
  }

  function render() {
    draw();
    ask();
  }

  return { element, link, render };
}
