// What a chart flags beside its values: non-finite points, restarts, provisional rows, health,
// and spikes that leave the frame.

import { catalog } from "../data/catalog.js";
import { state } from "../data/state.js";
import { h } from "../widgets/dom.js";
import { count, exact, short } from "../widgets/format.js";

const SIGNS = { nonfinite: "×", restart: "↻", health: "!" };
const LABEL_PIXELS = 40;

/** Gives {kind, x, step, run, color, text} for each mark of one run's line. */
export function marksOf({ run, color, line }, name) {
  const { attempts = [], events = [] } =
    (catalog.marksX === state.x && catalog.marks.get(run.id)) || {};
  const first = events.find((event) => event.kind === "nonfinite" && event.name === name);
  const mark = (kind, { x, step }, text) => ({ kind, x, step, run, color, text });
  const nonfinite = (m) => {
    const rank = m.rank >= 0 && run.world_size > 1 ? ` on rank ${m.rank}` : "";
    return mark("nonfinite", m, `${exact(Number(m.value))} at step ${count(m.step)}${rank}`);
  };
  const provisional = (m) => {
    const why = `rank ${m.missing.join(", ")} had not reported`;
    return mark("provisional", m, `step ${count(m.step)} is provisional: ${why}`);
  };
  const restart = ({ x, start_step: step, number }) =>
    mark("restart", { x, step }, `attempt ${number} resumed from step ${count(step)}`);
  return [
    ...line.nonfinite.map(nonfinite),
    ...line.provisional.map(provisional),
    ...attempts.filter((a) => a.restart && a.start_step != null).map(restart),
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
    .flatMap(({ kind, x, color }) => {
      const at = plot.pixelX(x);
      if (at < left - 1 || at > right + 1 || at - last[kind] < 15) return [];
      const crowded = at - last[kind] < 30;
      last[kind] = at;
      return h(
        `.mark.${kind}`,
        { "data-crowded": crowded, style: { left: `${at}px`, "--color": color } },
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
    .flatMap(({ trace, side, x, y }) => {
      const at = plot.pixelX(x);
      if (at < left || at > right) return [];
      const free = labelled[side].every((other) => Math.abs(other - at) > LABEL_PIXELS);
      if (free) labelled[side].push(at);
      return h(
        `.tip.${side}`,
        {
          "data-flipped": at > right - LABEL_PIXELS,
          style: { left: `${at}px`, "--color": trace.color },
        },
        free && h("span", short(y, 3)),
      );
    });
}
