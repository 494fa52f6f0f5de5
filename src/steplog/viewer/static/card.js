// One name's tile. It loads only while in sight, and gives up its data when far out of sight.

import { serial } from "./api.js";
import { h, iconButton } from "./dom.js";
import { state, toggle } from "./state.js";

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
    const cut = name.lastIndexOf("/") + 1;
    const title = h("h3", { title: name, "aria-label": name }, h("span.prefix", {}, name.slice(0, cut)), h("span", {}, name.slice(cut)));
    this.element = h("article.card.loading", { "data-name": name }, h("header", {}, title, this.tools), this.body, this.note);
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
    });
  }

  /** `entries` are the shown runs that have this name. */
  show(entries) {
    this.entries = entries;
    for (const [key, button] of Object.entries(this.toggles)) button.setAttribute("aria-pressed", state[key].includes(this.name));
    this.element.classList.toggle("wide", state.wide.includes(this.name));
    this.refresh();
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
