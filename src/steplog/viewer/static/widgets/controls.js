// The controls of a toolbar. Each shows and sets one key of the state.

import { onState, state, update } from "../data/state.js";
import { debounce, empty, h } from "./dom.js";

/** Text and sliders wait for a pause in the input. */
export function bound(key, attributes) {
  const input = h("input", { spellcheck: "false", autocomplete: "off", ...attributes });
  const property = input.type === "checkbox" ? "checked" : "value";
  const set = () => update({ [key]: input.type === "range" ? +input.value : input[property] });
  const pause = input.type === "range" ? 25 : 120;
  input.addEventListener("input", input.type === "checkbox" ? set : debounce(set, pause));
  input[property] = state[key];
  onState((keys) => {
    if (keys.includes(key)) input[property] = state[key];
  });
  return input;
}

export const search = (key, label, placeholder = `${label} (regex)`) =>
  bound(key, { type: "search", class: "grow", placeholder, "aria-label": label });

export const check = (key, label) => h("label.check", bound(key, { type: "checkbox" }), label);

/** A menu, for `setOptions` to fill. A choice also makes the changes in `more`. */
export const choice = (key, more = {}, attributes = {}) =>
  h("select", {
    ...attributes,
    onchange: ({ target }) => update({ [key]: target.value, ...more }),
  });

export const resetZoom = () => update({ zoom: [] });

export function zoomButton() {
  const button = h("button.accent", { onclick: resetZoom }, "Reset zoom");
  const show = () => button.toggleAttribute("hidden", !state.zoom.length);
  show();
  onState(show);
  return button;
}

export const tab = (controls, content) => h(".tab", h(".toolbar", controls), content);

export const noRuns = () =>
  empty("No runs are selected", h("p", "Tick a run in the list, or clear the run filter."));
