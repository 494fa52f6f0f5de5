// Tables of one name: a page of one or two runs' rows at a step. The server searches and sorts.

import { declare, state, update } from "../data/state.js";
import { debounce, h, refill, setOptions } from "../widgets/dom.js";
import { count, exact, plural, short } from "../widgets/format.js";
import { player } from "../widgets/player.js";
import { heading, SteppedCard } from "./stepped.js";

const ROWS = 50;
const USUAL = { left: "", right: "", search: "", sort: "", descending: false, side: 0, pair: true };
const ALONE = "/"; // As `right`. No run has this id.

// For each table with a choice: its name and those choices, as a query.
declare({ table: [] });

export class Sheet extends SteppedCard {
  constructor(name) {
    super(name);
    const menu = (key, label) =>
      h("select.labels", {
        "aria-label": label,
        onchange: ({ target }) => this.choose({ [key]: target.value }),
      });
    this.menus = [menu("left", "Run"), menu("right", "Run beside it")];
    this.search = h("input", {
      type: "search",
      placeholder: "Search all cells",
      "aria-label": `Search ${name}`,
      maxlength: 1000,
      spellcheck: "false",
      oninput: debounce(() => this.choose({ search: this.search.value }), 150),
    });
    this.pair = h("input", {
      type: "checkbox",
      onchange: () => this.choose({ pair: this.pair.checked }),
    });
    const why = "The runs have the same prompts. Keep their rows together in a search or a sort.";
    this.pairing = h("label.check", { title: why, hidden: true }, this.pair, "Pair rows");
    this.pager = h(".pager");
    this.scroller = h(".cells", { tabindex: 0 });
    this.element.classList.add("tabular");
    const controls = h(".controls", this.search, this.menus, this.pairing, this.pager);
    this.body.append(this.scrub, controls, this.scroller);
    this.offset = 0;
  }

  release() {
    super.release();
    this.drawnKey = null;
    this.scroller.replaceChildren();
  }

  get choices() {
    const own = state.table
      .map((text) => new URLSearchParams(text))
      .find((p) => p.get("") === this.name);
    const read = (text, usual) =>
      typeof usual === "string"
        ? text
        : typeof usual === "number"
          ? +(text === "1")
          : text === "true";
    const each = Object.entries(USUAL);
    return Object.fromEntries(
      each.map(([key, usual]) => [key, own?.has(key) ? read(own.get(key), usual) : usual]),
    );
  }

  choose(changes) {
    const made = Object.entries({ ...this.choices, ...changes }).filter(
      ([key, value]) => value !== USUAL[key],
    );
    const others = state.table.filter((text) => new URLSearchParams(text).get("") !== this.name);
    const own = made.length ? [String(new URLSearchParams([["", this.name], ...made]))] : [];
    this.turn(0);
    update({ table: [...others, ...own] });
  }

  turn(offset) {
    Object.assign(this, { offset, toTop: true });
  }

  chosen() {
    const { left, right } = this.choices;
    const find = (id, among) => among.find(({ run }) => run.id === id) ?? among[0];
    const first = find(left, this.entries);
    const others = this.entries.filter((entry) => entry !== first);
    const chosen = [first, right !== ALONE && find(right, others)].filter(Boolean);
    const options = (entries) => entries.map(({ run }) => [run.id, run.short.brief]);
    setOptions(this.menus[0], options(this.entries), first?.run.id);
    setOptions(
      this.menus[1],
      [[ALONE, "No second run"], ...options(others)],
      chosen[1]?.run.id ?? ALONE,
    );
    for (const menu of this.menus) menu.hidden = this.entries.length < 2;
    return chosen;
  }

  async present(all, step, signal) {
    const samples = all.filter(({ item }) => item?.type === "table");
    const choices = this.choices;
    if (document.activeElement !== this.search) this.search.value = choices.search;
    const lacking = all.filter((sample) => !samples.includes(sample));
    const notes = lacking.map(({ run }) =>
      h("p.muted", `${run.short.brief} has no table up to this step.`),
    );
    const query = {
      run: samples.map(({ run }) => run.id),
      file: samples.map(({ item }) => item.file),
      time: samples.map(({ item }) => item.time),
      search: choices.search,
      sort: choices.sort,
      descending: +choices.descending,
      side: choices.side,
      pair: +choices.pair,
      offset: this.offset,
      rows: ROWS,
    };
    const key = JSON.stringify([
      query,
      step,
      all.map(({ run, color }) => [run.short.brief, color]),
    ]);
    if (key === this.drawnKey) return;
    let page;
    try {
      page = samples.length ? await this.ask("table", query, null, signal) : null;
    } finally {
      // After a fault, the rows of another step must not stay.
      if (!signal.aborted) {
        refill(this.scroller, notes, page && this.grid(page, samples, step));
        refill(this.pager, page && this.paging(page));
        this.drawnKey = page ? key : null;
      }
    }
    this.pair.checked = choices.pair;
    this.pairing.hidden = !page?.pairable;
    if (this.toTop) this.scroller.scrollTop = 0;
    this.toTop = false;
  }

  paging({ offset, tables }) {
    const [found, total] = ["found", "total"].map((key) =>
      Math.max(...tables.map((part) => part[key])),
    );
    const arrow = (label, sign, to) => {
      const possible = to >= 0 && to < found;
      const onclick = () => {
        if (possible) this.turn(to);
        this.refresh();
      };
      return h(
        "button.icon",
        {
          title: label,
          "aria-label": label,
          "aria-disabled": !possible,
          "data-key": label,
          onclick,
        },
        sign,
      );
    };
    const of = this.choices.search
      ? `${count(found)} found in ${count(total)}`
      : plural(total, "row");
    if (found <= ROWS) return h("span", of);
    return [
      h("span", `${count(offset + 1)}–${count(Math.min(offset + ROWS, found))} of ${of}`),
      arrow("Previous rows", "‹", offset - ROWS),
      arrow("Next rows", "›", offset + ROWS),
    ];
  }

  /** The parts lie side by side in one table, so rows that are paired stay level. */
  grid({ shared, tables }, samples, step) {
    const own = tables.map((part, side) => {
      const save = h("a", { href: samples[side].item.url, title: "Download all rows" }, "Parquet");
      return { ...part, side, numbered: !shared, title: [heading(samples[side], step), save] };
    });
    const parts = shared
      ? [{ ...shared, side: null, numbered: true, title: "Both runs" }, ...own]
      : own;
    const span = (part) => Math.max(1, part.columns.length + part.numbered);
    const across = (number, cell) =>
      parts.map((part) => {
        const cells = [
          part.numbered && number(part),
          ...part.columns.map((column) => cell(column, part)),
        ];
        const row = cells.some(Boolean) ? cells.filter(Boolean) : [h("td")];
        row[0].classList.add("first");
        return row;
      });
    const head = h(
      "thead",
      h(
        "tr",
        parts.map((part) => h("th.first", { colspan: span(part) }, h(".who", part.title))),
      ),
      h(
        "tr",
        across(
          () => h("th.number.index", "#"),
          (column, part) => this.header(column, part.side, Boolean(shared)),
        ),
      ),
    );
    const { search } = this.choices;
    const length = Math.max(...parts.map((part) => part.rows.length));
    const row = (_, i) =>
      h(
        "tr",
        across(
          (part) => h("td.number.index", i < part.rows.length && count(part.rows[i] + 1)),
          (column, part) => (i < part.rows.length ? cell(column, i, search) : h("td")),
        ),
      );
    const none = !length && h("p.muted", search ? "No cell has this text." : "The table is empty.");
    const texts = parts
      .flatMap((part) => part.columns)
      .filter(({ kind }) => kind === "text").length;
    return [
      h("table", { style: { "--texts": texts } }, head, h("tbody", Array.from({ length }, row))),
      none,
    ];
  }

  /** A click sorts upwards, the next downwards, and the third as logged. */
  header({ name, kind }, side, paired) {
    const now = this.choices;
    const sorted = now.sort === name && !(paired && side !== null && side !== now.side);
    const done = sorted && now.descending;
    const next = {
      sort: done ? "" : name,
      descending: sorted && !done,
      side: done ? 0 : (side ?? 0),
    };
    const order = sorted ? (now.descending ? "descending" : "ascending") : null;
    const button = h(
      "button",
      { "data-key": `${side} ${name}`, onclick: () => this.choose(next) },
      name,
    );
    return h(`th.${kind}`, { "aria-sort": order }, button);
  }
}

function cell({ name, kind, cells }, i, search) {
  const value = cells[i];
  if (value === null) return h(`td.${kind}.muted`, { title: "None" }, "–");
  if (kind === "media")
    return h(
      "td.media",
      h(
        "div",
        value.map((file) => (file.url ? player(file, name) : h("p", file.caption))),
      ),
    );
  if (kind === "number") {
    // Whole numbers come as text, which keeps all their digits.
    const [number, whole] = [Number(value), typeof value === "string" && /\d/.test(value)];
    const attributes = {
      title: whole ? null : exact(number),
      "data-fault": !Number.isFinite(number),
    };
    return h("td.number", attributes, whole ? value : short(number, 5));
  }
  const text = h("div", marked(value, search));
  // A match may lie in the part that would be folded away.
  const folds =
    (value.length > 500 || value.split("\n", 12).length > 11) && !text.querySelector("mark");
  return h(`td.${kind}`, text, folds && unfolder(text));
}

function unfolder(text) {
  const toggle = () => {
    const isFolded = text.classList.toggle("folded");
    text.classList.toggle("unfolded", !isFolded);
    button.textContent = isFolded ? "Show all" : "Show less";
  };
  const button = h("button.link", { onclick: toggle });
  toggle();
  return button;
}

const MOST_MARKS = 200;

function marked(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const parts = text.split(pattern);
  const first = parts.slice(0, 2 * MOST_MARKS).map((part, i) => (i % 2 ? h("mark", part) : part));
  return [first, parts.slice(2 * MOST_MARKS).join("")];
}
