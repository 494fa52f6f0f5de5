// What the page says of findings and unusual series: a bar above the charts, and a flag on each.

import { catalog } from "../data/catalog.js";
import { shown, store } from "../data/runs.js";
import { state } from "../data/state.js";
import { unusual } from "../data/unusual.js";
import { h, matcher, refill, setText, swatch } from "./dom.js";
import { count, plural, short } from "./format.js";

const MOST_NAMED = 5;
const MOST_LISTED = 50; // In the opened bar.
const WORDS = {
  spike: "spike",
  diverged: "divergence",
  blowup: "blow-up",
  collapse: "collapse",
  nonfinite: "NaN/∞",
};
const VERBS = { spike: "spiked", diverged: "diverged", nonfinite: "turned NaN or ∞" };

/** As in "blows up to 1,000× at step 1,401". */
export function account({ kind, step, since = step, times, stays }) {
  const steps = since < step ? `steps ${count(since)}–${count(step)}` : `step ${count(step)}`;
  const [at, size] = [`${since < step ? "in" : "at"} ${steps}`, times && `${short(times, 2)}×`];
  if (kind === "spike") return `spikes to ${size} ${at}`;
  if (kind === "blowup") return `blows up to ${size} from ${steps}`;
  if (kind === "collapse") return `collapses to zero ${at}`;
  if (size) return `rises ${at}, and turns NaN or ∞`;
  return `is NaN or ∞ ${stays ? `from ${steps} on` : at}`;
}

/** By name, the most telling finding as {rank, word, text, leads, runId}. */
export function alarmsOf(found) {
  const alarms = new Map();
  for (const finding of found) {
    const { name, kind, follows, runId } = finding;
    if (alarms.has(name)) continue;
    const after = follows ? `, after ${follows}` : "";
    const text = `In ${store.byId.get(runId).label}, ${name} ${account(finding)}${after}.`;
    alarms.set(name, { rank: alarms.size, word: WORDS[kind], text, leads: !follows, runId });
  }
  return alarms;
}

/** One alarm for a family's `members`, or none. */
export function alarmOfAll(alarms, members) {
  const some = members.flatMap(({ name }) => alarms.get(name) ?? []);
  if (!some.length) return null;
  const first = some.reduce((a, b) => (b.rank < a.rank ? b : a));
  return { ...first, word: `${count(some.length)} of ${count(members.length)} unusual` };
}

/**
 * The findings that pass the filter. If they are many, the first of each episode and kind stands
 * for the `others`.
 */
function episodes() {
  const [matches, firsts] = [matcher(state.filter), new Map()];
  const passing = unusual.found.filter(({ name, told }) => !told && matches(name));
  for (const finding of passing) {
    const { runId, name, kind, follows } = finding;
    const key = JSON.stringify([
      runId,
      passing.length > MOST_NAMED ? (follows ?? name) : name,
      kind,
    ]);
    if (firsts.has(key)) firsts.get(key).others += 1;
    else firsts.set(key, { ...finding, others: 0 });
  }
  const leads = unusual.leads.filter(({ name, series }) => matches(name) || matches(series));
  // What a run has recovered from must not push aside what may still be wrong.
  const [lasting, past] = [false, true].map((is) => leads.filter((one) => one.recovered === is));
  const others = [...firsts.values()];
  const cut = others.findLastIndex(({ kind, stays }) => stays || kind === "blowup") + 1;
  return [...lasting, ...others.slice(0, cut), ...past, ...others.slice(cut)];
}

/** A finding of the health checks, as in "loss diverged at step 301 on rank 1 in blocks.2". */
function leadChip(lead, entries, open) {
  const { name, kind, step, ranks, layer, runId, series, zoom } = lead;
  const { run, color } = entries.find((entry) => entry.run.id === runId);
  const many = ranks.length === run.world_size ? "all ranks" : plural(ranks.length, "rank");
  const who = ranks.length > 1 ? many : `rank ${ranks[0]}`;
  const where = ranks.length > 0 && run.world_size > 1 ? ` on ${who}` : "";
  // The filter must not hide the chart that the click is for.
  const filter = matcher(state.filter)(series) ? state.filter : "";
  return h(
    "button.lead",
    {
      "data-series": name,
      "data-key": `${runId} ${kind} ${step}`,
      "data-recovered": lead.recovered,
      title: `${run.label}: ${lead.message}`,
      onclick: () => open(series, runId, { x: "step", zoom, filter }),
    },
    entries.length > 1 && [swatch(color), h("span.muted", run.short.brief)],
    h("b", name),
    h("span", `${VERBS[kind]} at step ${count(step)}${where}`),
    layer && h("span", "· first in layer ", h("b.layer", layer)),
    lead.recovered && h("span.muted", "· recovered"),
  );
}

function chip(finding, entries, open) {
  const { name, runId, others, tied, follows } = finding;
  const { run, color } = entries.find((entry) => entry.run.id === runId);
  const isTied = !follows && tied > 0;
  const company = isTied
    ? `${count(tied)} more at that very step`
    : others > 0 && `${count(others)} more after it`;
  return h(
    "button",
    {
      "data-series": name,
      "data-key": `${runId} ${name}`,
      title: `${run.label}: ${name}`,
      onclick: () => open(name, runId),
    },
    entries.length > 1 && [swatch(color), h("span.muted", run.short.brief)],
    h("b", name),
    h("span", account(finding)),
    company && h("span.muted", `· ${company}`),
  );
}

/** Only the user changes its height, so a new finding moves no card. A click calls `open`. */
export function findingsBar(control, open) {
  const list = h(".list", { role: "group", "aria-label": "Unusual series" });
  const more = h("button.link.rest", { hidden: true, onclick: () => unfold() });
  let [drawn, all, isOpen] = [[], [], false];

  function unfold() {
    isOpen = element.classList.toggle("open");
    fit();
  }

  /** A finding is whole or absent, and `more` tells of what kinds the absent ones are. */
  function fit() {
    const chips = [...list.querySelectorAll("button")];
    for (let n = isOpen ? chips.length : Math.min(chips.length, MOST_NAMED); ; n -= 1) {
      chips.forEach((chip, i) => (chip.hidden = i >= n));
      const kinds = [...new Set(all.slice(n).map(({ kind }) => WORDS[kind]))].join(", ");
      const rest = kinds && `${count(all.length - n)} more: ${kinds}`;
      setText(more, isOpen ? `Show fewer${rest && ` (${rest})`}` : rest);
      if (isOpen || n <= 1 || list.scrollWidth <= list.clientWidth) return;
    }
  }

  function content(entries) {
    all = episodes();
    const none = unusual.waiting ? "Looking for unusual series…" : "No series is unusual.";
    return [
      all.slice(0, MOST_LISTED).map((one) => (one.zoom ? leadChip : chip)(one, entries, open)),
      unusual.errors.length > 0 && h("span.fault", `Not judged: ${unusual.errors.join("; ")}`),
      !all.length &&
        !unusual.errors.length &&
        h("span.muted", unusual.found.length ? "No series that matches is unusual." : none),
    ];
  }
  const element = h(".findings", list, more, control);
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(element);
  return {
    element,
    render() {
      const entries = shown();
      element.hidden = catalog.loaded && !catalog.names.length;
      const looks = entries.map(({ run, color }) => [run.short.brief, color]);
      const key = [unusual.found, JSON.stringify([state.filter, looks])];
      if (key.every((part, i) => part === drawn[i])) return;
      drawn = key;
      refill(list, content(entries));
      fit();
    },
  };
}
