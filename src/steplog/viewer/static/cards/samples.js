// Images, sounds, videos or texts of one name: the shown runs side by side, at one step.

import { fill, h } from "../widgets/dom.js";
import { count } from "../widgets/format.js";
import { player } from "../widgets/player.js";
import { heading, SteppedCard } from "./stepped.js";

export class Samples extends SteppedCard {
  constructor(name) {
    super(name);
    this.figures = h(".figures");
    this.element.classList.add("samples");
    this.body.append(this.scrub, this.figures);
    this.release();
  }

  release() {
    super.release();
    this.drawn = new Map();
    this.figures.replaceChildren();
  }

  /** A figure keeps its content until that changes, so a sound plays on while the runs grow. */
  present(samples, step) {
    const drawn = new Map();
    for (const sample of samples) {
      const { run, item } = sample;
      const figure = this.drawn.get(run.id) ?? h("figure", h("figcaption.who"), h("div"));
      const key = JSON.stringify(item ?? step);
      fill(figure.firstChild, heading(sample, step));
      if (figure.key !== key) figure.lastChild.replaceWith(content(item, step, run.label));
      drawn.set(run.id, Object.assign(figure, { key, className: item?.type ?? "" }));
    }
    const [figures, before] = [[...drawn.values()], [...this.figures.children]];
    if (figures.length !== before.length || figures.some((figure, i) => figure !== before[i]))
      fill(this.figures, figures);
    const kinds = new Set(samples.flatMap(({ item }) => (item ? `of-${item.type}` : [])));
    this.figures.className = ["figures", ...kinds].join(" ");
    this.drawn = drawn;
  }
}

function content(item, step, label) {
  if (!item) return h("p.muted", `Nothing up to step ${count(step)}`);
  if (item.type === "text") return h("pre", item.text);
  const about = `Step ${item.step} of ${label}`;
  if (!item.images) return player(item, about);
  if (!item.images.length) return h("p.muted", "No images");
  return h(
    ".pictures",
    item.images.map((image) => player(image, about)),
  );
}
