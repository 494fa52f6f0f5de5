// Shows a long list of rows of one height by making only those in sight.

import { h, refill } from "./dom.js";

const MARGIN = 10;

export class Rows {
  /**
   * `body` lies inside `scroller`; `make(item)` gives a row that is `height` pixels high.
   * `drawn()` is called after rows were made.
   */
  constructor(scroller, body, height, make, drawn = () => {}) {
    Object.assign(this, { scroller, body, height, make, drawn, items: [], pressed: false });
    // A row that was replaced between a press and its release would lose the click.
    body.addEventListener("pointerdown", ({ button }) => (this.pressed = button === 0));
    const release = () => {
      this.pressed = false;
      this.draw();
    };
    for (const type of ["pointerup", "pointercancel"])
      addEventListener(type, () => this.pressed && setTimeout(release));
    scroller.addEventListener("scroll", () => this.draw(), { passive: true });
    new ResizeObserver(() => this.draw()).observe(scroller);
  }

  /** `looks(item)` is all that its row shows: until it changes, the rows stay. */
  set(items, looks) {
    Object.assign(this, { items, looks });
    this.draw();
  }

  draw() {
    if (this.pressed) return;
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
    this.drawn();
  }
}
