// The Charts tab: its controls, over a gallery of scalar series.

import { Chart } from "../cards/chart.js";
import { Gallery } from "../cards/gallery.js";
import { scalars } from "../data/catalog.js";
import { state } from "../data/state.js";
import { bound, check, choice, search, tab, zoomButton } from "../widgets/controls.js";
import { empty, field, h, setOptions } from "../widgets/dom.js";

const MOST_AXES = 200;

function axes() {
  const names = scalars();
  const likely = /token|sample|epoch|flop|step/i;
  const ordered = [
    ...names.filter((name) => likely.test(name)),
    ...names.filter((name) => !likely.test(name)),
  ];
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
    kinds: { scalar: Chart },
    filterKey: "filter",
    other: "Metrics",
    nothing: () =>
      empty(
        "No numbers yet",
        h("p", "A chart appears here as soon as a selected run logs a value and ends a step:"),
        h("pre", 'sl.log_averaged("train/loss", loss)\nrun.step()'),
      ),
  });
  const axis = choice("x", { zoom: [] });
  const controls = [
    search("filter", "Filter charts"),
    zoomButton(),
    field("X axis", axis),
    field("Smoothing", bound("smooth", { type: "range", min: 0, max: 1, step: 0.05 })),
    check("band", "Min/max"),
    check("hidden", "Hidden attempts"),
  ];
  return {
    element: tab(controls, gallery.element),
    render() {
      setOptions(axis, axes(), state.x);
      gallery.render();
    },
  };
}
