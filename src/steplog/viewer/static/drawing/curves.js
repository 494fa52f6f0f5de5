// The geometry of a chart: outlines and ranges. No DOM.

/** Each number once. */
export const ascending = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);

/** The outline of the area between two edges, as one polygon for each unbroken stretch. */
export function band(x, low, high) {
  const stretches = [[]];
  x.forEach((at, i) =>
    Number.isFinite(at + low[i] + high[i])
      ? stretches.at(-1).push(i)
      : stretches.at(-1).length && stretches.push([]),
  );
  return stretches
    .filter((stretch) => stretch.length > 1)
    .map((stretch) => {
      const back = [...stretch].reverse();
      return {
        xs: [...stretch, ...back].map((i) => x[i]),
        ys: [...stretch.map((i) => high[i]), ...back.map((i) => low[i])],
      };
    });
}

export function extent(arrays, keep = () => true) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values) {
      if (!Number.isFinite(value) || !keep(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return low <= high ? [low, high] : null;
}

/**
 * The range `whole`, unless spikes make it over `most` times as high as the rest, `calm`: then
 * `calm` and some room. Lines that are level within their noise have no shape, and give more.
 */
export function fitted(whole, calm, lines, most) {
  const size = (range) => (range ? range[1] - range[0] : 0);
  const height = size(calm);
  if (!height || size(whole) <= most * height) return whole;
  const room = size(lines) <= height / 4 ? 3 * height : height / 4;
  return [Math.max(whole[0], calm[0] - room), Math.min(whole[1], calm[1] + room)];
}

/** A range with some air around it, which is never empty. */
export function padded(range, log = false, share = 0.05) {
  if (log) return padded((range ?? [1, 10]).map(Math.log10), false, share).map((p) => 10 ** p);
  const [low, high] = range ?? [0, 1];
  const isWide = high - low > Math.abs(high) * 1e-13;
  const air = isWide ? high * share - low * share : Math.abs(high) * 0.1 || 1;
  return [low - air, high + air];
}

export function nearest(values, target) {
  let [best, least] = [-1, Infinity];
  values.forEach((value, i) => {
    if (Math.abs(value - target) < least) [best, least] = [i, Math.abs(value - target)];
  });
  return best;
}
