// A window of one run's log lines, which can grow either way and is cut at the other end.

import { get } from "./api.js";

const MOST_LINES = 2000;
const START = "0.0.0";

/** A list of the server's pages. Each has the cursors of its two ends. */
export class LogWindow {
  constructor(query) {
    this.query = query;
    this.pages = [];
  }

  get lines() {
    return this.pages.flatMap((page) => page.lines);
  }

  get hasOlder() {
    return this.pages[0].before != null;
  }

  get hasNewer() {
    return this.pages.at(-1).more;
  }

  ask(params) {
    return get("logs", { ...this.query, ...params });
  }

  /** At the end of the log, or at the step that `place` names. */
  async open(place) {
    this.pages = [await this.ask(place)];
    this.focus = this.pages[0].focus;
  }

  async older() {
    const [first] = this.pages;
    const page = await this.ask({ before: first.before });
    if (page.lines.length) this.pages.unshift(page);
    else first.before = page.before;
    while (this.isFull()) {
      this.pages.pop();
      this.pages.at(-1).more = true;
    }
    await this.check(page);
  }

  async newer(limit) {
    const last = this.pages.at(-1);
    const page = await this.ask({ after: last.after, limit });
    if (page.lines.length) this.pages.push(page);
    else Object.assign(last, { after: page.after, more: page.more });
    while (this.isFull()) this.pages.shift();
    await this.check(page);
  }

  /** Learns whether there are newer lines, and takes none. */
  async peek() {
    const page = await this.ask({ after: this.pages.at(-1).after, limit: 1 });
    this.pages.at(-1).more = page.more || page.lines.length > 0;
    await this.check(page);
  }

  isFull() {
    return this.pages.length > 1 && this.lines.length > MOST_LINES;
  }

  /** After a resume, lines that are here may have become abandoned, so they are read again. */
  async check({ basis }) {
    if (this.pages.every((page) => page.basis === basis)) return;
    const { before } = this.pages[0];
    const limit = Math.min(Math.max(this.lines.length, 1), 10_000);
    this.pages = [{ ...(await this.ask({ after: before ?? START, limit })), before }];
  }
}
