// One name's tile. It loads only while in sight, and gives up its data when far out of sight.

import { serial } from "../data/api.js";
import { shortName } from "../data/catalog.js";
import { h, fill, iconButton, letters } from "../widgets/dom.js";
import { state, toggle } from "../data/state.js";

const TITLE_MARGINS = 24; // In pixels.

export class Card {
  /** Subclasses define `load(signal)`, which brings the body up to date, and `release()`. */
  constructor(name) {
    Object.assign(this, { name, entries: [], inSight: false, requests: new AbortController() });
    this.toggles = {
      pin: iconButton("pin", "Pin to the top", () => toggle("pin", name)),
      wide: iconButton("expand", "Full width", () => toggle("wide", name)),
    };
    this.tools = h(".tools", {}, Object.values(this.toggles));
    this.body = h(".body");
    this.note = h(".note", { hidden: true });
    this.title = h("h3", { title: name, "aria-label": name });
    this.entitle(name);
    this.element = h(
      "article.card.loading",
      { "data-name": name },
      h("header", {}, this.title, this.tools),
      this.body,
      this.note,
    );
    this.element.card = this;
    this.refresh = serial(async () => {
      if (!this.inSight) return;
      const { signal } = this.requests;
      try {
        await this.load(signal);
      } catch (error) {
        if (signal.aborted) return;
        this.say(error.message, true);
      }
      this.element.classList.remove("loading");
      // Only now, so that shortening thousands of names does not hold up the first chart.
      if (this.inSight)
        this.entitle(shortName(name, letters(this.element.offsetWidth - TITLE_MARGINS)));
    });
  }

  /** `entries` are the shown runs that have this name. */
  show(entries) {
    this.entries = entries;
    for (const [key, button] of Object.entries(this.toggles))
      button.setAttribute("aria-pressed", state[key].includes(this.name));
    this.element.classList.toggle("wide", state.wide.includes(this.name));
    this.refresh();
  }

  entitle(text) {
    const cut = text.lastIndexOf("/") + 1;
    if (text !== this.title.textContent)
      fill(this.title, h("span.prefix", {}, text.slice(0, cut)), h("span", {}, text.slice(cut)));
  }

  say(text, isFault = false) {
    Object.assign(this.note, { textContent: text, title: text, hidden: !text });
    this.note.classList.toggle("fault", isFault);
  }

  sleep() {
    this.inSight = false;
    this.requests.abort();
    this.requests = new AbortController();
    this.release();
    this.element.classList.add("loading");
  }
}
