// Images or texts of one name: the shown runs side by side, with a slider over steps.

import { state, update } from "../data/state.js";
import { ascending } from "../drawing/curves.js";
import { fill, h, who } from "../widgets/dom.js";
import { count } from "../widgets/format.js";
import { Card } from "./card.js";

export class Samples extends Card {
  constructor(name) {
    super(name);
    this.slider = h("input", {
      type: "range",
      min: 0,
      "aria-label": `Step of ${name}`,
      oninput: () => this.slide(),
    });
    this.label = h("output");
    this.figures = h(".figures");
    this.element.classList.add("samples");
    this.body.append(this.figures, h(".scrub", this.slider, this.label));
    this.release();
  }

  release() {
    this.drawnKey = null;
    this.figures.replaceChildren();
  }

  /** At its end the slider follows the newest step. Elsewhere it sets the step of every card. */
  slide() {
    const index = +this.slider.value;
    update({ at: index === this.steps.length - 1 ? "" : String(this.steps[index]) });
  }

  async load(signal) {
    const { traces, faults } = await this.loadEach(this.entries, "media", {}, signal);
    this.steps = ascending(traces.flatMap(({ data }) => data.items.map((item) => item.step)));
    const last = this.steps.findLastIndex((step) => state.at === "" || step <= +state.at);
    const index = Math.max(0, last);
    const step = this.steps[index];
    this.slider.max = Math.max(0, this.steps.length - 1);
    Object.assign(this.slider, { value: index, disabled: this.steps.length < 2 });
    this.label.textContent = step === undefined ? "" : `Step ${count(step)}`;
    this.say(faults || (step === undefined ? "Nothing in this range" : ""), Boolean(faults));

    const samples = traces.flatMap(({ run, color, data }) => {
      const item = data.items.findLast((other) => other.step <= step);
      return item ? { run, color, item } : [];
    });
    const key = JSON.stringify([step, samples.map((s) => [s.run.short.brief, s.color, s.item])]);
    const figures = () => samples.map((sample) => figure(sample, step));
    if (key !== this.drawnKey) fill(this.figures, figures());
    this.drawnKey = key;
  }
}

function image({ url, width, caption, step }, label) {
  const broken = ({ target }) => target.replaceWith(h("p.muted", "This image cannot be read."));
  const attributes = { src: url, alt: caption ?? `Step ${step} of ${label}`, onerror: broken };
  return h("a", { href: url, target: "_blank" }, h(width < 128 ? "img.coarse" : "img", attributes));
}

function figure({ run, color, item }, step) {
  const earlier = item.step !== step && h("small", `step ${count(item.step)}`);
  const caption = h("figcaption.who", who({ run, color }), earlier);
  const content = item.type === "image" ? image(item, run.label) : h("pre", item.text);
  return h(`figure.${item.type}`, caption, content, item.caption && h("small", item.caption));
}
