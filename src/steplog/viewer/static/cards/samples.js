// Images or texts of one name: the shown runs side by side, with a slider over steps.

import { get } from "../data/api.js";
import { Card } from "./card.js";
import { h, fill, swatch } from "../widgets/dom.js";
import { count } from "../widgets/format.js";
import { stamp } from "../data/runs.js";
import { state, update } from "../data/state.js";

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
    this.body.append(this.figures, h(".scrub", {}, this.slider, this.label));
    this.release();
  }

  release() {
    Object.assign(this, { held: new Map(), drawnKey: null });
    this.figures.replaceChildren();
  }

  /** At its end the slider follows the newest step. Elsewhere it sets the step of every card. */
  slide() {
    const index = +this.slider.value;
    update({ at: index === this.steps.length - 1 ? "" : String(this.steps[index]) });
  }

  async load(signal) {
    const zoom = state.x === "step" ? state.zoom : [];
    const range = zoom.length ? { start: Math.floor(zoom[0]), stop: Math.ceil(zoom[1]) + 1 } : {};
    const [held, faults] = [new Map(), []];
    const traces = await Promise.all(
      this.entries.map(async (entry) => {
        const id = JSON.stringify([entry.run.id, stamp(entry.run), zoom]);
        const data =
          this.held.get(id) ??
          (await get("media", { run: entry.run.id, name: this.name, ...range }, signal).catch(
            (error) => void faults.push(`${entry.run.label}: ${error.message}`),
          ));
        held.set(id, data);
        return { ...entry, items: data?.items ?? [] };
      }),
    );
    signal.throwIfAborted();
    this.held = held;
    this.steps = [...new Set(traces.flatMap(({ items }) => items.map((item) => item.step)))].sort(
      (a, b) => a - b,
    );
    const index = Math.max(
      0,
      this.steps.findLastIndex((step) => state.at === "" || step <= +state.at),
    );
    const step = this.steps[index];
    this.slider.max = Math.max(0, this.steps.length - 1);
    Object.assign(this.slider, { value: index, disabled: this.steps.length < 2 });
    this.label.textContent = step === undefined ? "" : `Step ${count(step)}`;
    this.say(
      faults.join("; ") || (step === undefined ? "Nothing in this range" : ""),
      faults.length > 0,
    );

    const samples = traces.flatMap(({ run, color, items }) => {
      const item = items.findLast((other) => other.step <= step);
      return item ? { label: run.label, brief: run.short.brief, color, item } : [];
    });
    const key = JSON.stringify([step, samples]);
    if (key !== this.drawnKey)
      fill(
        this.figures,
        samples.map((sample) => figure(sample, step)),
      );
    this.drawnKey = key;
  }
}

function figure({ label, brief, color, item }, step) {
  const broken = (event) =>
    event.target.replaceWith(h("p.muted", {}, "This image cannot be read."));
  const content =
    item.type === "image"
      ? h(
          "a",
          { href: item.url, target: "_blank" },
          h(item.width < 128 ? "img.coarse" : "img", {
            src: item.url,
            alt: item.caption ?? `Step ${item.step} of ${label}`,
            onerror: broken,
          }),
        )
      : h("pre", {}, item.text);
  return h(
    `figure.${item.type}`,
    {},
    h(
      "figcaption.who",
      { title: label },
      swatch(color),
      h("span", {}, brief),
      item.step !== step && h("small", {}, `step ${count(item.step)}`),
    ),
    content,
    item.caption && h("small", {}, item.caption),
  );
}
