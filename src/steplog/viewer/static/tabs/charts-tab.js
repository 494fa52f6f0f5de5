// The Charts tab: its controls, over a gallery of scalar series.

import { Chart } from "../cards/chart.js";
import { Gallery } from "../cards/gallery.js";
import { catalog } from "../data/catalog.js";
import { declare, state, update } from "../data/state.js";
import { unusual, watchUnusual } from "../data/unusual.js";
import { Family } from "../family/card.js";
import { bound, check, choice, search, tab, zoomButton } from "../widgets/controls.js";
import { empty, field, h, setOptions } from "../widgets/dom.js";
import { alarmsOf, findingsBar } from "../widgets/findings.js";

declare({ unusualFirst: true });

const MOST_AXES = 200;

function axes() {
  const likely = /token|sample|epoch|flop|step/i;
  // A layer's norm is no axis, and hundreds of them would crowd out the series that are.
  const place = ({ name, family }) => (family ? 2 : 0) + !likely.test(name);
  const ordered = catalog.names
    .filter((entry) => entry.type === "scalar" && place(entry) < 3)
    .sort((a, b) => place(a) - place(b))
    .map(({ name }) => name);
  // Of thousands of names, those that are pinned are offered too.
  const offered = new Set([
    ...ordered.slice(0, MOST_AXES),
    ...state.pin,
    ...(state.x.startsWith("series:") ? [state.x.slice(7)] : []),
  ]);
  return [
    ["step", "Step"],
    ["elapsed", "Time since start"],
    ...[...offered].map((name) => [`series:${name}`, name]),
  ];
}

export function chartsTab() {
  const gallery = new Gallery({
    kinds: { scalar: Chart, family: Family },
    filterKey: "filter",
    other: "Metrics",
    nothing: () =>
      empty(
        "No numbers yet",
        h("p", "A chart appears here as soon as a selected run logs a value and ends a step:"),
        h("pre", 'sl.log_averaged("train/loss", loss)\nrun.step()'),
      ),
  });
  const axis = choice(
    "x",
    { zoom: [] },
    { title: "Pin a series that is missing here, and it is offered too" },
  );
  const controls = [
    search("filter", "Filter charts"),
    zoomButton(),
    field("X axis", axis),
    check("logx", "Log x"),
    field("Smoothing", bound("smooth", { type: "range", min: 0, max: 1, step: 0.05 })),
    check("band", "Min/max"),
    check("hidden", "Hidden attempts"),
  ];
  const bar = findingsBar(check("unusualFirst", "Unusual first"), (open, layersOf, view) => {
    gallery.seekAgain();
    update({ open, layersOf, ...view });
    render();
  });
  const refresh = watchUnusual(render);
  let [found, alarms, order] = [null, new Map(), new Map()];

  // Flags are always up to date. The order waits while somebody is at the cards, but for the
  // page's first findings, which a pointer that happens to rest there must not hold up.
  function render() {
    refresh();
    if (found !== unusual.found) [found, alarms] = [unusual.found, alarmsOf(unusual.found)];
    const isFirst = unusual.isFirstLook && !order.size && alarms.size > 0;
    const isHeld =
      gallery.element.querySelector(":focus-visible") ||
      (gallery.element.matches(":hover") && !isFirst);
    if (isFirst && !isHeld) gallery.seekAgain();
    if (!isHeld) order = alarms;
    setOptions(axis, axes(), state.x);
    bar.render();
    gallery.render({ order, alarms, sorted: state.unusualFirst });
  }
  for (const event of ["pointerleave", "focusout"])
    gallery.element.addEventListener(event, () => order === alarms || setTimeout(render));

  const element = tab(controls, [bar.element, gallery.element]);
  element.classList.add("charts");
  return { element, render };
}
