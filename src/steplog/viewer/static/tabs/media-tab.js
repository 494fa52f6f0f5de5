// The Media tab: distributions, images and texts.

import { Distribution } from "../cards/distribution.js";
import { h, empty } from "../widgets/dom.js";
import { Gallery } from "../cards/gallery.js";
import { Samples } from "../cards/samples.js";
import { bound } from "../data/state.js";
import { zoomButton } from "../cards/zoom-button.js";

export function mediaTab() {
  const gallery = new Gallery({
    kinds: { histogram: Distribution, image: Samples, text: Samples },
    filterKey: "media",
    other: "Media",
    nothing: () =>
      empty(
        "No distributions, images or texts",
        h("p", {}, "The selected runs have none. These calls store them:"),
        h(
          "pre",
          {},
          'sl.log_distribution("weights", tensor)\nrun.write({"sample": sl.Image(pixels), "answer": text})',
        ),
      ),
  });
  const filter = bound("media", {
    type: "search",
    class: "grow",
    placeholder: "Filter media (regex)",
    "aria-label": "Filter media",
  });
  return {
    element: h(".tab.media", {}, h(".toolbar", {}, filter, zoomButton()), gallery.element),
    render: () => gallery.render(),
  };
}
