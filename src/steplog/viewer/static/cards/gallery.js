// Cards in sections by name prefix. Cards and sections are made a page at a time, so the number
// of names costs only the filter's pass over them.

import { catalog } from "../data/catalog.js";
import { shown } from "../data/runs.js";
import { state, toggle } from "../data/state.js";
import { noRuns } from "../widgets/controls.js";
import { empty, fill, h, icon } from "../widgets/dom.js";
import { alarmOfAll } from "../widgets/findings.js";
import { count } from "../widgets/format.js";
import { sectionsOf } from "./sections.js";

const CARDS = 12;
const SECTIONS = 20;
const TITLES = { pinned: "Pinned", unusual: "Unusual" };

/** Makes `parent` hold `children`, moving as few as it can: a moved element loses the focus. */
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach(
    (child, i) =>
      parent.children[i] === child || parent.insertBefore(child, parent.children[i] ?? null),
  );
}

export class Gallery {
  /** `kinds` maps a type of series to its card; `filterKey` is the state that holds the pattern. */
  constructor({ kinds, filterKey, other, nothing }) {
    Object.assign(this, { kinds, filterKey, other, nothing });
    Object.assign(this, { cards: new Map(), sections: new Map(), limit: SECTIONS, ranking: {} });
    this.element = h(".gallery.scroll");
    this.end = h("button.more", { onclick: () => this.grow() }, "More sections");
    this.message = h("div");
    const watch = (margin, action) => {
      const notice = ({ target, isIntersecting }) => action(isIntersecting, target.card);
      const options = { root: this.element, rootMargin: `${margin}px 0px` };
      return new IntersectionObserver((changes) => changes.forEach(notice), options);
    };
    this.near = watch(100, (inSight, card) => Object.assign(card, { inSight }).refresh());
    this.far = watch(1200, (within, card) => within || card.sleep());
    watch(400, (within) => within && this.grow()).observe(this.end);
  }

  grow() {
    this.limit += SECTIONS;
    this.render();
  }

  /** `alarms` flag the unusual names, and `order` ranks them. If `sorted`, their cards go first. */
  render(ranking = this.ranking) {
    this.ranking = ranking;
    const { order = new Map(), alarms = new Map(), sorted = false } = ranking;
    const names = catalog.names.filter((entry) => this.kinds[entry.type]);
    const groups = sectionsOf(names, state[this.filterKey], order, sorted);
    const [entries, cards, sections] = [shown(), new Map(), new Map()];
    const sought = this.seek(groups);
    const place = (tile, id = `${tile.type} ${tile.name}`) => {
      const card = this.cards.get(id) ?? this.card(tile.name, tile.type);
      cards.set(id, card);
      card.element.classList.toggle("opened", tile.name === state.open);
      card.flag(tile.members ? alarmOfAll(alarms, tile.members) : alarms.get(tile.name));
      card.show(
        entries.filter(({ run }) => tile.runs.has(run.id)),
        tile,
      );
      if (!tile.beside) return card.element;
      const beside = place(tile.beside, `beside ${tile.beside.name}`);
      beside.card.hasWholeTitle = true;
      arrange(card.pair, [card.element, beside]);
      return card.pair;
    };
    for (const [key, members] of groups.slice(0, this.limit)) {
      const section = this.sections.get(key) ?? this.section(key);
      const open = !state.toggled.includes(key) || members.includes(sought);
      section.limit = Math.max(section.limit, members.indexOf(sought) + 1);
      const page = open ? members.slice(0, section.limit) : [];
      section.heading.setAttribute("aria-expanded", open);
      section.size.textContent = count(members.length);
      section.more.hidden = !open || page.length === members.length;
      section.more.textContent = `Show more (${count(members.length - page.length)} left)`;
      arrange(
        section.grid,
        page.map((tile) => place(tile)),
      );
      sections.set(key, section);
    }
    for (const [key, card] of this.cards) {
      if (cards.has(key)) continue;
      this.near.unobserve(card.element);
      this.far.unobserve(card.element);
      card.sleep();
    }
    Object.assign(this, { cards, sections });
    this.end.hidden = groups.length <= this.limit;
    fill(this.message, !groups.length && catalog.loaded && this.why(names.length, entries.length));
    arrange(this.element, [
      ...[...sections.values()].map((section) => section.element),
      this.end,
      this.message,
    ]);
    if (sought) this.element.querySelector(".opened").scrollIntoView({ block: "nearest" });
  }

  /** Has the next render scroll to the opened series, even if it did so before. */
  seekAgain() {
    this.opened = null;
  }

  /** The tile of a series that has just been opened, for which it makes room on the page. */
  seek(groups) {
    if (state.open === this.opened) return null;
    for (const [i, [key, tiles]] of groups.entries()) {
      const tile = tiles.find(({ name, beside }) => (beside?.name ?? name) === state.open);
      if (!tile) continue;
      this.opened = state.open;
      this.limit = Math.max(this.limit, i + 1);
      if (state.toggled.includes(key)) queueMicrotask(() => toggle("toggled", key));
      return tile;
    }
    this.opened = null;
    return null;
  }

  why(names, runs) {
    if (!runs) return noRuns();
    if (catalog.error) return empty("The names could not be read", h("p", catalog.error));
    if (names)
      return empty(
        "No name matches",
        h("p", "None of ", count(names), " names matches ", h("code", state[this.filterKey]), "."),
      );
    return this.nothing();
  }

  card(name, type) {
    const card = new this.kinds[type](name);
    this.near.observe(card.element);
    this.far.observe(card.element);
    return card;
  }

  section(key) {
    const section = { limit: CARDS, size: h("span.size"), grid: h(".grid") };
    const title = TITLES[key] ?? (key.slice(0, -1) || this.other);
    section.heading = h(
      "button",
      { onclick: () => toggle("toggled", key) },
      icon("chevron"),
      h("span.label", title),
      section.size,
    );
    section.more = h("button.more", {
      onclick: () => {
        section.limit += 4 * CARDS;
        this.render();
      },
    });
    section.element = h("section", h("h2", section.heading), section.grid, section.more);
    return section;
  }
}
