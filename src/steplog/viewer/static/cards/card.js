// One name's tile. It loads only while in sight, and gives up its data when far out of sight.

import { get, serial } from "../data/api.js";
import { shortName } from "../data/catalog.js";
import { stamp } from "../data/runs.js";
import { state, toggle } from "../data/state.js";
import { fill, h, iconButton, letters, setText } from "../widgets/dom.js";

const TITLE_MARGINS = 24; // In pixels.

/** The zoom, if it is one of steps. */
export const stepZoom = () => (state.x === "step" ? state.zoom : []);

export class Card {
  /**
   * Subclasses define `load(signal)`, which brings the body up to date, and `release()`. They may
   * define `prepare()`, for what can be done while `load` waits for the server.
   */
  constructor(name) {
    Object.assign(this, { name, entries: [], inSight: false, requests: new AbortController() });
    this.held = new Map();
    this.toggles = {
      pin: iconButton("pin", "Pin to the top", () => toggle("pin", name)),
      wide: iconButton("expand", "Full width", () => toggle("wide", name)),
    };
    this.tools = h(".tools", Object.values(this.toggles));
    this.body = h(".body");
    this.note = h(".note", { hidden: true });
    this.title = h("h3", { title: name, "aria-label": name });
    this.entitle(name);
    this.alarm = h("span.alarm", { hidden: true });
    this.element = h(
      "article.card.loading",
      { "data-name": name },
      h("header", this.title, this.alarm, this.tools),
      this.body,
      this.note,
    );
    this.element.card = this;
    this.refresh = serial(async () => {
      if (!this.inSight) return;
      const { signal } = this.requests;
      try {
        await Promise.all([this.load(signal), this.prepare?.()]);
      } catch (error) {
        if (signal.aborted) return;
        this.say(error.message, true);
      }
      this.element.classList.remove("loading");
      // Only now, so that shortening thousands of names does not hold up the first chart.
      if (!this.inSight || this.hasWholeTitle) return;
      const alarm = this.alarm.hidden ? 0 : this.alarm.offsetWidth + TITLE_MARGINS;
      const room = this.element.offsetWidth - alarm - TITLE_MARGINS;
      this.entitle(shortName(name, letters(room)));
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

  /** Says that the series is unusual, in a `word` and a `text`. Null takes that back. */
  flag(alarm) {
    setText(this.alarm, alarm?.word ?? "");
    this.alarm.title = alarm?.text ?? "";
    this.alarm.classList.toggle("leads", Boolean(alarm?.leads));
  }

  /** Asks `route` about the zoomed steps of each run that changed. Each trace has its `data`. */
  async loadEach(entries, route, query, signal) {
    const zoom = stepZoom();
    const range = zoom.length ? { start: Math.floor(zoom[0]), stop: Math.ceil(zoom[1]) + 1 } : {};
    const held = new Map();
    const load = async (entry) => {
      const id = JSON.stringify([entry.run.id, stamp(entry.run), zoom]);
      const params = { run: entry.run.id, name: this.name, ...query, ...range };
      try {
        held.set(id, this.held.get(id) ?? (await get(route, params, signal)));
        return { ...entry, data: held.get(id) };
      } catch (error) {
        return { fault: `${entry.run.label}: ${error.message}` };
      }
    };
    const loaded = await Promise.all(entries.map(load));
    signal.throwIfAborted();
    this.held = held;
    const faults = loaded.flatMap(({ fault }) => fault ?? []).join("; ");
    return { traces: loaded.filter(({ data }) => data), faults };
  }

  entitle(text) {
    const cut = text.lastIndexOf("/") + 1;
    if (text !== this.title.textContent)
      fill(this.title, h("span.prefix", text.slice(0, cut)), h("span", text.slice(cut)));
  }

  say(text, isFault = false) {
    Object.assign(this.note, { textContent: text, title: text, hidden: !text });
    this.note.classList.toggle("fault", isFault);
  }

  sleep() {
    this.inSight = false;
    this.requests.abort();
    this.requests = new AbortController();
    this.held = new Map();
    this.release();
    this.element.classList.add("loading");
  }
}
