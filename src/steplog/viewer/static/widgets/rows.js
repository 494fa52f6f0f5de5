// Shows a long list of rows of one height by making only those in sight.

import { h, refill } from "./dom.js";

const MARGIN = 10;

export class Rows {
  /** `body` lies inside `scroller`; `make(item)` gives a row that is `height` pixels high. */
  constructor(scroller, body, height, make) {
    Object.assign(this, { scroller, body, height, make, items: [] });
    scroller.addEventListener("scroll", () => this.draw(), { passive: true });
    new ResizeObserver(() => this.draw()).observe(scroller);
  }

  /** `looks(item)` is all that its row shows: until it changes, rows stay, mid-click too. */
  set(items, looks) {
    Object.assign(this, { items, looks });
    this.draw();
  }

  draw() {
    const { scroller, body, height, items } = this;
    const first = Math.max(
      0,
      Math.min(Math.floor(scroller.scrollTop / height), items.length) - MARGIN,
    );
    const shown = items.slice(
      first,
      first + Math.ceil(scroller.clientHeight / height) + 2 * MARGIN,
    );
    const key = JSON.stringify([first, items.length, shown.map((item) => this.looks(item))]);
    if (key === this.key) return;
    this.key = key;
    const gap = (rows) =>
      rows > 0 &&
      h(body.tagName === "TBODY" ? "tr" : "div", {
        "aria-hidden": true,
        style: { height: `${rows * height}px` },
      });
    refill(
      body,
      gap(first),
      shown.map((item) => this.make(item)),
      gap(items.length - first - shown.length),
    );
  }
}
