// Keeps work that reads a whole live run from taking all of the server's time.

const REST = 4; // Times as long as the work took.

export class Pace {
  /** `again` is called when a rest that was asked about is over. */
  constructor(again) {
    Object.assign(this, { again, notBefore: 0, timer: 0 });
  }

  isResting() {
    const left = this.notBefore - performance.now();
    clearTimeout(this.timer);
    if (left > 0) this.timer = setTimeout(this.again, left + 1);
    return left > 0;
  }

  async run(work) {
    const start = performance.now();
    const result = await work();
    const now = performance.now();
    this.notBefore = now + Math.min(REST * (now - start), 10_000);
    return result;
  }
}
