// One of the table's metrics against one of its config keys, with a dot for each run. The dots are
// elements placed in percent, so that they follow the window's size and take clicks.

import { groupBy } from "../data/lists.js";
import { declare, state, toggle } from "../data/state.js";
import { choice } from "../widgets/controls.js";
import { field, fill, h, setOptions, setText } from "../widgets/dom.js";
import { plural, short, tickLabels } from "../widgets/format.js";
import { hideTooltip, showTooltip } from "../widgets/tooltip.js";
import { extent, padded } from "./curves.js";
import { decimal, logTicks, multiples } from "./plot.js";

const FEW_VALUES = 12; // Each of them gets a label.
const FAR = 10; // Times the range of the middle half.
const SPREAD = 3; // In percent: runs with one value stand side by side, so that none is hidden.

// Whether it is open, the metric's name, and the config key.
declare({ scatter: false, plot: "", against: "" });

/** `at(number)` is a place in percent, and `ticks` are [number, label]. */
function axis(numbers, log, air) {
  const range = padded(extent([numbers]), log, air);
  const scale = log ? Math.log10 : Number;
  const [low, high] = range.map(scale);
  const ticks = log ? logTicks(...range, 6) : multiples(decimal((high - low) / 6), low, high);
  return {
    at: (number) => `${(100 * (scale(number) - low)) / (high - low)}%`,
    ticks: tickLabels(ticks).map((label, i) => [ticks[i], label]),
  };
}

/** Few values are named one by one, each within `room`. */
function settingAxis({ scale, places, labels }) {
  const stride = Math.ceil(places.length / FEW_VALUES);
  const air = scale === "ordinal" ? stride / 2 / Math.max(1, places.length - 1) : 0.06;
  const found = axis(places, scale === "log", air);
  if (scale !== "ordinal" && stride > 1) return found;
  const ticks = places.map((place, i) => [place, labels[i]]).filter((_, i) => i % stride === 0);
  return { ...found, ticks, room: `${95 / ticks.length}%` };
}

/** The range outside which a few results would flatten all others. The best are always inside. */
function fences(values, direction) {
  const sorted = [...values].sort((a, b) => a - b);
  const quarter = Math.floor(sorted.length / 4);
  const [low, high] = [sorted[quarter], sorted.at(-1 - quarter)];
  const reach = high > low ? FAR * (high - low) : Infinity;
  return [
    direction === "min" ? -Infinity : low - reach,
    direction === "max" ? Infinity : high + reach,
  ];
}

/** `clicked(run)` is called for a click on its dot. */
export function scatter(clicked) {
  const [metricMenu, keyMenu] = [choice("plot"), choice("against")];
  const logBox = h("input", { type: "checkbox", onchange: () => toggle("log", logBox.name) });
  const [note, frame] = [h("span.remark"), h(".frame")];
  const menus = [field("Plot", metricMenu), field("against", keyMenu)];
  const bar = h(".bar", menus, h("label.check", logBox, "Log scale"), note);
  const element = h(".scatter", { role: "region", "aria-label": "Metric by setting" }, bar, frame);
  let drawn;

  function dot({ run, color, lines }, mark, style) {
    const point = ({ clientX, clientY }) =>
      showTooltip(
        clientX,
        clientY,
        h("b", run.label),
        lines.map((line) => h("div", line)),
      );
    const events = { onpointermove: point, onpointerleave: hideTooltip };
    const label = [run.label, ...lines].join(", ");
    const names = { role: "img", "aria-label": label, onclick: () => clicked(run) };
    const kind = `span.dot${color ? ".on" : ""}${mark ? `.off.${mark}` : ""}`;
    return h(kind, {
      ...names,
      ...events,
      style: { ...style, "--color": color ?? "var(--muted)" },
    });
  }

  function draw(points, setting, log, direction) {
    const usable = (y) => Number.isFinite(y) && (!log || y > 0);
    const values = points.map(({ y }) => y).filter(usable);
    const [low, high] = log ? [0, Infinity] : fences(values, direction);
    const mark = ({ y }) => (usable(y) ? (y > high && "above") || (y < low && "below") : "lost");
    const fits = (point) => !mark(point);
    const x = settingAxis(setting.axis);
    const y = axis(
      points.filter(fits).map((point) => point.y),
      log,
      0.07,
    );
    const columns = groupBy(points, (point) => point.x);
    function place(point) {
      const column = columns.get(point.x);
      const gap = columns.size > FEW_VALUES ? 0 : Math.min(0.5, SPREAD / column.length);
      const aside = gap * (column.indexOf(point) - (column.length - 1) / 2);
      const left = `calc(${x.at(point.x)} + ${aside}%)`;
      return fits(point) ? { left, bottom: y.at(point.y) } : { left };
    }
    hideTooltip();
    fill(
      frame,
      y.ticks.map(([at, label]) => h(".y", { style: { bottom: y.at(at) } }, h("span", label))),
      x.ticks.map(([at, label]) =>
        h(".x", { title: label, style: { left: x.at(at), "max-width": x.room ?? "none" } }, label),
      ),
      points.map((point) => dot(point, mark(point), place(point))),
    );
    const marks = points.map(mark).filter(Boolean);
    const lost = marks.filter((kind) => kind === "lost").length;
    return [
      lost && `× marks ${plural(lost, "run")} with no ${log ? "positive" : "finite"} value.`,
      marks.length > lost && `Arrows mark ${plural(marks.length - lost, "run")} far off the scale.`,
    ];
  }

  /** `metrics` and `settings` are the table's columns, and `colors` has the shown runs' by id. */
  function render({ runs, colors, metrics, settings }) {
    element.hidden = !state.scatter;
    if (element.hidden) return;
    const named = (columns, name) => columns.find(({ title }) => title === name);
    const metric = named(metrics, state.plot) ?? metrics.find(({ main }) => main) ?? metrics[0];
    const setting = named(settings, state.against) ?? settings[0];
    const metricOption = ({ title, over, label }) => [title, `${over} ${label}`];
    setOptions(metricMenu, metrics.map(metricOption), metric?.title);
    setOptions(
      keyMenu,
      settings.map(({ title, label }) => [title, label]),
      setting?.title,
    );
    frame.hidden = !metric || !setting;
    if (frame.hidden) {
      drawn = null;
      return setText(
        note,
        "This needs a metric, and a config key in which the listed runs differ.",
      );
    }
    const log = state.log.includes(metric.title);
    Object.assign(logBox, { name: metric.title, checked: log });
    const points = runs
      .filter((run) => metric.value(run) !== undefined && setting.value(run) != null)
      .map((run) => ({
        run,
        color: colors.get(run.id),
        x: setting.axis.places[setting.value(run)],
        y: metric.value(run),
        lines: [
          `${setting.title} = ${setting.hint(run)}`,
          `${metric.over} ${metric.title} = ${metric.hint(run, (value) => short(value, 6))}`,
        ],
      }));
    const looks = points.map(({ run, color, lines }) => [run.id, run.label, color, lines]);
    const key = JSON.stringify([looks, runs.length, setting.axis, log, metric.direction]);
    if (key === drawn) return;
    drawn = key;
    const lacking = runs.length - points.length;
    const remarks = [
      { log: "The x axis is logarithmic.", ordinal: "The x values are evenly spaced." }[
        setting.axis.scale
      ],
      ...draw(points, setting, log, metric.direction),
      lacking && `Left out: ${plural(lacking, "run")} without both values.`,
    ];
    setText(note, remarks.filter(Boolean).join(" "));
    note.title = note.textContent;
  }

  return { element, render };
}
