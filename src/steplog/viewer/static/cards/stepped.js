// A card that shows each run's value at one step, which a slider chooses from all that there are.

import { get } from "../data/api.js";
import { stamp } from "../data/runs.js";
import { state, update } from "../data/state.js";
import { h, who } from "../widgets/dom.js";
import { count } from "../widgets/format.js";
import { Card, stepZoom } from "./card.js";

/** A run's name. A value that is not of the slider's step says so. */
export function heading({ run, color, item }, step) {
  const earlier = item && item.step !== step;
  const title = `This run has none at step ${count(step)}. This is its last before that.`;
  return [
    who({ run, color }),
    earlier && h("small.earlier", { title }, `step ${count(item.step)}`),
  ];
}

export class SteppedCard extends Card {
  /** Subclasses define `present(samples, step, signal)`. A sample is {run, color, item?}. */
  constructor(name) {
    super(name);
    this.slider = h("input", {
      type: "range",
      min: 0,
      "aria-label": `Step of ${name}`,
      oninput: () => this.go(+this.slider.value),
    });
    const arrow = (label, sign, by) =>
      h(
        "button.icon",
        { title: label, "aria-label": label, onclick: () => this.go(+this.slider.value + by) },
        sign,
      );
    this.arrows = [arrow("Previous step", "‹", -1), arrow("Next step", "›", 1)];
    this.label = h("output");
    this.scrub = h(".scrub", this.arrows[0], this.slider, this.arrows[1], this.label);
    this.element.classList.add("stepped");
    this.body.addEventListener("pointerleave", () => this.refresh());
    this.steps = [];
    this.answers = {};
  }

  release() {
    this.answers = {};
  }

  /** At its end the slider follows the newest step. Elsewhere it sets the step of every card. */
  go(index) {
    if (this.steps[index] === undefined) return;
    this.followed = undefined;
    update({ at: index === this.steps.length - 1 ? "" : String(this.steps[index]) });
    this.place();
  }

  /** Moves the slider to the page's step, or the last before it, and gives that. */
  place() {
    const newest = this.isBeingRead() ? (this.followed ?? Infinity) : Infinity;
    const wanted = state.at === "" ? newest : +state.at;
    const last = this.steps.filter((step) => step <= wanted).length - 1;
    const [index, max] = [Math.max(0, last), Math.max(0, this.steps.length - 1)];
    const step = this.steps[index];
    this.followed = state.at === "" ? step : undefined;
    Object.assign(this.slider, { max, value: index, disabled: max === 0 });
    this.arrows.forEach((arrow, end) => arrow.setAttribute("aria-disabled", index === end * max));
    this.slider.setAttribute("aria-valuetext", `Step ${step}`);
    return step;
  }

  /** While the user is at a value, a newer one does not replace it. */
  isBeingRead() {
    const content = this.body.lastElementChild;
    const isPlaying = [...content.querySelectorAll("audio, video")].some((one) => !one.paused);
    return isPlaying || content.matches(":hover") || content.querySelector(".unfolded") !== null;
  }

  /** The runs to show. */
  chosen() {
    return this.entries;
  }

  /** Asks again only if the question has changed, or what it is `about`. */
  async ask(route, params, about, signal) {
    const key = JSON.stringify([params, about]);
    if (this.answers[route]?.key !== key) {
      const answer = await get(route, params, signal);
      signal.throwIfAborted();
      this.answers[route] = { key, answer };
    }
    return this.answers[route].answer;
  }

  async load(signal) {
    const [entries, zoom] = [this.chosen(), stepZoom()];
    const stamps = entries.map(({ run }) => stamp(run));
    const query = { run: entries.map(({ run }) => run.id), name: this.name };
    if (zoom.length)
      Object.assign(query, { start: Math.floor(zoom[0]), stop: Math.ceil(zoom[1]) + 1 });
    const listed = await this.ask("steps", query, stamps, signal);
    this.steps = listed.steps;
    const step = this.place();
    const { items, errors } =
      step === undefined ? listed : await this.ask("samples", { ...query, step }, stamps, signal);
    const samples = entries.map((entry) => ({ ...entry, item: items?.[entry.run.id] }));
    await this.present(step === undefined ? [] : samples, step, signal);
    // Only now, so that it never names another step than the one that is shown.
    this.label.textContent = step === undefined ? "" : `Step ${count(step)}`;
    const failed = entries.filter(({ run }) => Object.hasOwn(errors, run.id));
    const faults = failed.map(({ run }) => `${run.label}: ${errors[run.id]}`).join("; ");
    this.say(faults || (step === undefined ? "Nothing in this range" : ""), Boolean(faults));
  }
}
