// What a chart flags beside its values: non-finite points, forks, restarts, provisional rows,
// health, and spikes that leave the frame.

import { catalog } from "../data/catalog.js";
import { state } from "../data/state.js";
import { h } from "../widgets/dom.js";
import { count, exact, short, stepRange } from "../widgets/format.js";

const SIGNS = { nonfinite: "×", fork: "↳", restart: "↻", health: "!" };
const LABEL_PIXELS = 40;

/** Says where a spike or a NaN was logged. In a row of several steps, that is not known exactly. */
export function whereLogged({ since, step, rank }, run) {
  const steps = `${since < step ? "in steps" : "at step"} ${stepRange(since, step)}`;
  return rank >= 0 && run.world_size > 1 ? `${steps} on rank ${rank}` : steps;
}

/** The marks of where a run left its parent, and of where it resumed. */
export function beginnings({ run, color }) {
  const { attempts = [], fork } = (catalog.marksX === state.x && catalog.marks.get(run.id)) || {};
  const mark = (kind, x, step, text) => ({ kind, x, step, run, color, text });
  const restart = ({ x, start_step: step, number }) =>
    mark("restart", x, step, `attempt ${number} resumed from step ${count(step)}`);
  const forked = ({ x, step, label }) =>
    mark("fork", x, step, `forked from ${label} at step ${count(step)}`);
  return [
    ...(fork ? [forked(fork)] : []),
    ...attempts.filter((a) => a.restart && a.start_step != null).map(restart),
  ].filter(({ x }) => x != null);
}

/** Gives {kind, x, step, run, attempt, color, text} for each mark of one run's line. */
export function marksOf({ run, color, line, attempt }, name) {
  // An abandoned line has only the marks of its own points.
  const { events = [] } =
    (attempt === undefined && catalog.marksX === state.x && catalog.marks.get(run.id)) || {};
  const first = events.find((event) => event.kind === "nonfinite" && event.name === name);
  const mark = (kind, { x, step }, text) => ({ kind, x, step, run, attempt, color, text });
  const nonfinite = (m) => mark("nonfinite", m, `${exact(Number(m.value))} ${whereLogged(m, run)}`);
  const provisional = (m) => {
    const why = `rank ${m.missing.join(", ")} had not reported`;
    return mark("provisional", m, `step ${count(m.step)} is provisional: ${why}`);
  };
  return [
    ...line.nonfinite.map(nonfinite),
    ...line.provisional.map(provisional),
    ...(attempt === undefined ? beginnings({ run, color }) : []),
    ...events
      .filter((e) => e.kind !== "nonfinite" || e === first)
      .map((e) => mark(e === first ? "nonfinite" : "health", e, e.message)),
  ].filter(({ x }) => x != null);
}

/** The badges over a plot. Marks of one kind that would overlap share one. */
export function badges(marks, plot) {
  const { left, right } = plot.frame;
  const last = {};
  return marks
    .filter((mark) => SIGNS[mark.kind])
    .sort((a, b) => a.x - b.x)
    .flatMap(({ kind, x, color, attempt }) => {
      const at = plot.pixelX(x);
      if (!(at >= left - 1 && at <= right + 1) || at - last[kind] < 15) return [];
      const crowded = at - last[kind] < 30;
      last[kind] = at;
      return h(
        `.mark.${kind}`,
        {
          "data-crowded": crowded,
          "data-abandoned": attempt !== undefined,
          style: { left: `${at}px`, "--color": color },
        },
        h("b", SIGNS[kind]),
      );
    });
}

/** An arrow for each spike that leaves the frame. Of values that overlap, the furthest shows. */
export function tips(peaks, plot) {
  const { left, right } = plot.frame;
  const labelled = { low: [], high: [] };
  const beyond = (peak) => Math.abs(peak.y - peak.tip);
  return peaks
    .filter((peak) => beyond(peak) > 0)
    .sort((a, b) => beyond(b) - beyond(a))
    .flatMap(({ color, side, x, y }) => {
      const at = plot.pixelX(x);
      if (at < left || at > right) return [];
      const free = labelled[side].every((other) => Math.abs(other - at) > LABEL_PIXELS);
      if (free) labelled[side].push(at);
      return h(
        `.tip.${side}`,
        { "data-flipped": at > right - LABEL_PIXELS, style: { left: `${at}px`, "--color": color } },
        free && h("span", short(y, 3)),
      );
    });
}
