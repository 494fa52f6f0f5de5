// What the tooltip says of one place on a chart.

import { state } from "../data/state.js";
import { h, swatch, who } from "../widgets/dom.js";
import { count, date, duration, exact, short } from "../widgets/format.js";
import { nearest } from "./curves.js";

const MOST_ROWS = 12;
const MOST_MARKS = 4;
const SNAP_PIXELS = 6;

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
        h("td", who(row)),
        used.map(([key]) => h("td", row[key])),
      ),
    ),
    rows.length > MOST_ROWS && h("tr", h("td.muted", `and ${rows.length - MOST_ROWS} more`)),
  );
}

function runRow({ run, color, line }, i) {
  const single = line.n[i] === 1;
  const spread = line.low[i] < line.high[i];
  return {
    run,
    color,
    x: line.x[i],
    y: line.value[i],
    at: line.step[i],
    time: line.time[i],
    steps: single ? count(line.step[i]) : `${count(line.step[i])}–${count(line.last_step[i])}`,
    [single ? "value" : "mean"]: single ? exact(line.value[i]) : short(line.value[i], 6),
    low: spread && short(line.low[i], 6),
    high: spread && short(line.high[i], 6),
    rank: spread && run.world_size > 1 && line.rank[i] >= 0 && String(line.rank[i]),
  };
}

function groupRow({ color, members, x, mean, deviation, n }, i) {
  const { run, line } = members[0];
  return {
    run,
    color,
    label: run.shortGroup.table,
    x: x[i],
    y: mean[i],
    at: line.step[nearest(line.x, x[i])],
    mean: short(mean[i], 6),
    deviation: n[i] > 1 && `± ${short(deviation[i], 3)}`,
    n: String(n[i]),
  };
}

function axisText(x) {
  if (state.x === "step") return `Step ${exact(x)}`;
  return state.x === "elapsed" ? duration(x) : `${state.x.replace(/^series:/, "")} ${short(x, 7)}`;
}

export function readout({ traces, means, peaks, marks, plot }, target, pixelY) {
  const away = (x) => Math.abs(plot.pixelX(x) - plot.pixelX(target));
  const rise = (y) => Math.abs(plot.pixelY(y) - pixelY);
  // The pointer snaps to a spike when it is nearer to its tip than to its foot.
  const peak =
    pixelY === null
      ? undefined
      : peaks
          .filter(
            (p) => away(p.x) <= SNAP_PIXELS && rise(p.tip) <= rise(p.trace.line.value[p.index]),
          )
          .sort((a, b) => rise(a.tip) - rise(b.tip) || away(a.x) - away(b.x))[0];
  const x = peak ? peak.trace.line.x[peak.index] : target;

  const rows = [
    ...traces
      .filter((trace) => !trace.group)
      .map((trace) => [trace.line.x, (i) => runRow(trace, i)]),
    ...means.map((mean) => [mean.x, (i) => groupRow(mean, i)]),
  ].flatMap(([xs, row]) => {
    const i = nearest(xs, x);
    return i < 0
      ? []
      : { ...row(i), outside: (i === 0 && x < xs[0]) || (i === xs.length - 1 && x > xs[i]) };
  });
  if (!rows.length) return null;
  // A run that ended earlier has no value here.
  const least = Math.min(...rows.map((row) => away(row.x)));
  const present = rows.filter((row) => !row.outside || away(row.x) <= least + 2 * SNAP_PIXELS);
  const distance = (row) =>
    pixelY === null ? away(row.x) : Math.hypot(away(row.x), rise(row.y)) || 1e6;
  const chosen =
    present.find((row) => row.run === peak?.trace.run) ??
    present.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  chosen.nearest = true;
  present.sort((a, b) => b.y - a.y || 0);
  if (present.indexOf(chosen) >= MOST_ROWS)
    present.splice(MOST_ROWS - 1, 0, ...present.splice(present.indexOf(chosen), 1));

  const oneStep =
    state.x === "step" && chosen.steps && present.every((row) => row.steps === chosen.steps);
  const title = oneStep
    ? `Step${chosen.steps.includes("–") ? "s" : ""} ${chosen.steps}`
    : axisText(chosen.x);
  const columns = [
    ["value", "value"],
    ["mean", "mean"],
    ["deviation", "std"],
    ["n", "runs"],
    ["low", "min"],
    ["high", "max"],
    ["rank", "worst rank"],
  ];
  const close = marks
    .filter((mark) => away(mark.x) <= SNAP_PIXELS + 2)
    .sort((a, b) => away(a.x) - away(b.x))
    .slice(0, MOST_MARKS);
  const notes = peak
    ? [{ ...peak.trace, text: `${exact(peak.y)} at step ${count(peak.step)}` }, ...close]
    : close;
  const subject = peak
    ? { run: peak.trace.run, step: peak.step }
    : (close[0] ?? { run: chosen.run, step: chosen.at });
  return {
    x: peak?.x ?? chosen.x,
    run: subject.run,
    step: subject.step,
    points: peak ? [{ x: peak.x, y: peak.tip, color: peak.trace.color }] : present,
    content: [
      h(".title", h("b", title), chosen.time && h("span.muted", date(chosen.time))),
      table(oneStep ? columns : [...columns, ["steps", "step"]], present),
      notes.map((note) =>
        h("p.flag", swatch(note.color), h("span", `${note.run.short.brief}: ${note.text}`)),
      ),
    ],
  };
}
