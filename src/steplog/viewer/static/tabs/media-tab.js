// The Media tab: distributions, images and texts.

import { Distribution } from "../cards/distribution.js";
import { Gallery } from "../cards/gallery.js";
import { Samples } from "../cards/samples.js";
import { search, tab, zoomButton } from "../widgets/controls.js";
import { empty, h } from "../widgets/dom.js";

const EXAMPLE = `sl.log_distribution("weights", tensor)
run.write({"sample": sl.Image(pixels), "answer": text})`;

export function mediaTab() {
  const gallery = new Gallery({
    kinds: { histogram: Distribution, image: Samples, text: Samples },
    filterKey: "media",
    other: "Media",
    nothing: () =>
      empty(
        "No distributions, images or texts",
        h("p", "The selected runs have none. These calls store them:"),
        h("pre", EXAMPLE),
      ),
  });
  const element = tab([search("media", "Filter media"), zoomButton()], gallery.element);
  element.classList.add("media");
  return { element, render: () => gallery.render() };
}
