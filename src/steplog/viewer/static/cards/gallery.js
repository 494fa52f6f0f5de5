// Cards in sections by name prefix. Cards and sections are made a page at a time, so the number
// of names costs only the filter's pass over them.

import { catalog } from "../data/catalog.js";
import { shown } from "../data/runs.js";
import { state, toggle } from "../data/state.js";
import { noRuns } from "../widgets/controls.js";
import { empty, fill, h, icon, matcher } from "../widgets/dom.js";
import { count } from "../widgets/format.js";

const CARDS = 12;
const SECTIONS = 20;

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
    Object.assign(this, { cards: new Map(), sections: new Map(), limit: SECTIONS });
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

  /** The matching names, as [key, names] in the order of the page. */
  groups(names) {
    const pins = new Set(state.pin);
    const matches = matcher(state[this.filterKey]);
    const groups = new Map([["pinned", []]]);
    for (const entry of names) {
      if (!pins.has(entry.name) && !matches(entry.name)) continue;
      const key = pins.has(entry.name)
        ? "pinned"
        : `${entry.name.slice(0, Math.max(0, entry.name.indexOf("/")))}/`;
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(entry);
    }
    return [...groups]
      .filter(([, members]) => members.length)
      .sort(([a], [b]) => (a === "system/") - (b === "system/"));
  }

  render() {
    const names = catalog.names.filter((entry) => this.kinds[entry.type]);
    const groups = this.groups(names);
    const [entries, cards, sections] = [shown(), new Map(), new Map()];
    for (const [key, members] of groups.slice(0, this.limit)) {
      const section = this.sections.get(key) ?? this.section(key);
      const open = !state.toggled.includes(key);
      const page = open ? members.slice(0, section.limit) : [];
      section.heading.setAttribute("aria-expanded", open);
      section.size.textContent = count(members.length);
      section.more.hidden = !open || page.length === members.length;
      section.more.textContent = `Show more (${count(members.length - page.length)} left)`;
      arrange(
        section.grid,
        page.map(({ name, type, runs }) => {
          const card = this.cards.get(`${type} ${name}`) ?? this.card(name, type);
          cards.set(`${type} ${name}`, card);
          card.show(entries.filter(({ run }) => runs.has(run.id)));
          return card.element;
        }),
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
    const title = key === "pinned" ? "Pinned" : key.slice(0, -1) || this.other;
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
