// The Media tab: distributions, tables, images, sounds, videos and texts.

import { Distribution } from "../cards/distribution.js";
import { Gallery } from "../cards/gallery.js";
import { Samples } from "../cards/samples.js";
import { Sheet } from "../cards/sheet.js";
import { search, tab, zoomButton } from "../widgets/controls.js";
import { empty, h } from "../widgets/dom.js";
import { loadStyles } from "../widgets/styles.js";

await loadStyles("media");

const SAMPLED = ["text", "image", "images", "audio", "video"];
const EXAMPLE = `sl.log_distribution("weights", tensor)
run.write({"sample": sl.Image(pixels), "rollouts": sl.Table(rows)})`;

export function mediaTab() {
  const gallery = new Gallery({
    kinds: {
      histogram: Distribution,
      table: Sheet,
      ...Object.fromEntries(SAMPLED.map((type) => [type, Samples])),
    },
    filterKey: "media",
    other: "Media",
    nothing: () =>
      empty(
        "No distributions, tables, images or texts",
        h("p", "The selected runs have none. These calls store them:"),
        h("pre", EXAMPLE),
      ),
  });
  const element = tab([search("media", "Filter media"), zoomButton()], gallery.element);
  element.classList.add("media");
  return { element, render: () => gallery.render() };
}
