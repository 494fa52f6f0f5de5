// What the tooltip says of one place on a chart.

import { state } from "../data/state.js";
import { h, swatch, who } from "../widgets/dom.js";
import { count, date, duration, short, stepRange } from "../widgets/format.js";
import { nearest } from "./curves.js";
import { whereLogged } from "./marks.js";

const MOST_ROWS = 12;
const MOST_MARKS = 4;
const SNAP_PIXELS = 6;
const DIGITS = 5;

/** A name that has to wrap does so between its words, and not inside a number. */
const breakable = (name) => name.split(/([_/])/).map((part, i) => [part, i % 2 > 0 && h("wbr")]);

export function table(columns, rows) {
  const used = columns.filter(([key]) => rows.some((row) => row[key]));
  return h(
    "table",
    h(
      "tr",
      h("th"),
      used.map(([, title]) => h("th", title)),
    ),
    rows.slice(0, MOST_ROWS).map((row) =>
      h(
        row.nearest ? "tr.nearest" : "tr",
        h("td", who({ ...row, label: breakable(row.label ?? row.run.short.brief) })),
        used.map(([key]) => h("td", row[key])),
      ),
    ),
    rows.length > MOST_ROWS && h("tr", h("td.muted", `and ${rows.length - MOST_ROWS} more`)),
  );
}

/** Writes values with the digits that it takes to tell them apart within this range. */
function writer([low, high]) {
  const shared = Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low));
  const digits = Math.min(DIGITS + Math.max(0, Math.floor(shared)), 15);
  return (value) => (Number.isSafeInteger(value) ? count(value) : short(value, digits));
}

const nameOf = ({ run, attempt }) =>
  attempt === undefined ? run.short.brief : `${run.short.brief} (attempt ${attempt}, abandoned)`;

function runRow(trace, i, text) {
  const { run, color, line, attempt } = trace;
  const spread = line.low[i] < line.high[i];
  return {
    run,
    color,
    attempt,
    label: nameOf(trace),
    y: line.value[i],
    drawn: line.shape.y[i],
    at: line.step[i],
    time: line.time[i],
    steps: stepRange(line.since[i], line.last_step[i]),
    isMean: line.n[i] > 1,
    value: text(line.value[i]),
    low: spread && text(line.low[i]),
    high: spread && text(line.high[i]),
    rank: spread && run.world_size > 1 && line.rank[i] >= 0 && String(line.rank[i]),
  };
}

function groupRow({ color, members, size, mean }, i, text) {
  const { run } = members.find((member) => member.run.id === mean.run);
  const [x, n] = [mean.x[i], mean.n[i]];
  // Between the longest run's points, the mean is interpolated, and covers no steps of its own.
  const ownSteps = x === mean.step[i] ? stepRange(mean.since[i], mean.last_step[i]) : count(x);
  return {
    run,
    color,
    label: run.shortGroup.brief,
    y: mean.value[i],
    drawn: mean.y[i],
    at: mean.step[i],
    steps: state.x === "step" && ownSteps,
    isMean: true,
    value: text(mean.value[i]),
    deviation: n > 1 && `± ${short(mean.deviation[i], 3)}`,
    n: n < size ? `${n} of ${size}` : String(n),
  };
}

/** The heading, which is about `chosen`, and a column that places the rows which lie elsewhere. */
function position(chosen, rows, xText) {
  const shared = (key) => rows.every((row) => row[key] === chosen[key]);
  const steps = chosen.steps && `${chosen.steps.includes("–") ? "Steps" : "Step"} ${chosen.steps}`;
  const stepColumn = shared("steps") ? [] : [["steps", "step"]];
  if (state.x === "step") return [steps, stepColumn];
  const isTime = !state.x.startsWith("series:");
  const name = isTime ? "time" : state.x.slice(7);
  for (const row of rows) row.where = state.x === "elapsed" ? duration(row.x) : xText(row.x);
  const along = isTime ? chosen.where : `${name} ${chosen.where}`;
  return [
    shared("steps") && steps ? `${along} · ${steps}` : along,
    shared("where") ? stepColumn : [["where", name.split("/").at(-1)]],
  ];
}

export function readout({ traces, groups, peaks, marks, plot, range }, target, pixelY) {
  const away = (x) => Math.abs(plot.pixelX(x) - plot.pixelX(target));
  const rise = (y) => Math.abs(plot.pixelY(y) - pixelY);
  const text = writer(range.y);
  // The pointer snaps to a spike when it is nearer to its tip than to its foot.
  const peak =
    pixelY === null
      ? undefined
      : peaks
          .filter((p) => away(p.x) <= SNAP_PIXELS && !(rise(p.tip) > rise(p.foot)))
          .sort((a, b) => rise(a.tip) - rise(b.tip) || away(a.x) - away(b.x))[0];
  const columnOf = (source) => (source.line ?? source.mean).x;
  const x = peak ? columnOf(peak.source)[peak.index] : target;

  const rows = [...traces, ...groups].flatMap((source) => {
    const xs = columnOf(source);
    const i = nearest(xs, x);
    // A log scale has no place for an x of zero.
    if (i < 0 || !Number.isFinite(away(xs[i]))) return [];
    const outside = (i === 0 && x < xs[0]) || (i === xs.length - 1 && x > xs[i]);
    return { ...(source.line ? runRow : groupRow)(source, i, text), source, x: xs[i], outside };
  });
  if (!rows.length) return null;
  // A run that ended earlier has no value here.
  const least = Math.min(...rows.map((row) => away(row.x)));
  const present = rows.filter((row) => !row.outside || away(row.x) <= least + 2 * SNAP_PIXELS);
  const distance = (row) => {
    const pixels = pixelY === null ? away(row.x) : Math.hypot(away(row.x), rise(row.drawn));
    return Number.isFinite(pixels) ? pixels : 1e6 + away(row.x);
  };
  const chosen =
    present.find((row) => row.source === peak?.source) ??
    present.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  chosen.nearest = true;
  present.sort((a, b) => b.y - a.y || 0);
  if (present.indexOf(chosen) >= MOST_ROWS)
    present.splice(MOST_ROWS - 1, 0, ...present.splice(present.indexOf(chosen), 1));

  const [title, where] = position(chosen, present, writer(range.x));
  const columns = [
    ["value", present.some((row) => row.isMean) ? "mean" : "value"],
    ["deviation", "std"],
    ["n", "runs"],
    ["low", "min"],
    ["high", "max"],
    ["rank", "on rank"],
    ...where,
  ];
  const close = marks
    .filter((mark) => away(mark.x) <= SNAP_PIXELS + 2)
    .sort((a, b) => away(a.x) - away(b.x))
    .slice(0, MOST_MARKS);
  const spike = peak && {
    ...peak,
    attempt: peak.source.attempt,
    text: `${text(peak.y)} ${whereLogged(peak, peak.run)}`,
  };
  const notes = spike ? [spike, ...close] : close;
  const { run, step, attempt } = notes[0] ?? { ...chosen, step: chosen.at };
  return {
    x: peak?.x ?? chosen.x,
    run,
    step,
    attempt,
    points: peak ? [{ x: peak.x, y: peak.tip, color: peak.color }] : present,
    content: [
      h(".title", h("b", title), chosen.time && h("span.muted", date(chosen.time))),
      table(columns, present),
      notes.map((note) =>
        h("p.flag", swatch(note.color), h("span", `${nameOf(note)}: ${note.text}`)),
      ),
    ],
  };
}
