// The button that shows while the charts are zoomed, and undoes it.

import { h } from "../widgets/dom.js";
import { resetZoom } from "./plot-card.js";
import { onState, state } from "../data/state.js";

export function zoomButton() {
  const button = h(
    "button.accent",
    { onclick: resetZoom, hidden: !state.zoom.length },
    "Reset zoom",
  );
  onState(() => (button.hidden = !state.zoom.length));
  return button;
}
