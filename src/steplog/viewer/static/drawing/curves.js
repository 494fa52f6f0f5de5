// The arithmetic of a chart: smoothing, spikes, means over runs, and ranges. No DOM.

/**
 * A centred triangular mean over `amount` / 30 of the points to each side. It narrows towards the
 * ends, so it neither lags nor bends a straight line, and it leaves a sparse series as it is.
 */
export function smooth(values, amount) {
  const radius = Math.floor((amount * values.length) / 30);
  return values.map((value, i) => {
    if (!Number.isFinite(value)) return NaN;
    const reach = Math.min(radius, i, values.length - 1 - i);
    let [sum, weights] = [0, 0];
    for (let j = i - reach; j <= i + reach; j++) {
      if (!Number.isFinite(values[j])) continue;
      const weight = reach + 1 - Math.abs(j - i);
      sum += weight * (values[j] - value);
      weights += weight;
    }
    return value + sum / weights;
  });
}

/** The [index, side] of extremes that lie four times as far from `centre` as their neighbours'. */
export function spikes(low, high, centre) {
  const reach = centre.map((value, i) => Math.max(high[i] - value, value - low[i]) || 0);
  return centre.flatMap((value, i) => {
    const [first, last] = [Math.max(0, i - 12), Math.min(reach.length - 1, i + 12)];
    let others = 0;
    for (let j = first; j <= last; j++) if (j !== i) others += reach[j];
    const far = (distance) =>
      distance > Math.abs(value) * 1e-9 && distance * (last - first) > 4 * others;
    return [far(value - low[i]) && [i, "low"], far(high[i] - value) && [i, "high"]].filter(Boolean);
  });
}

/** Each number once. */
export const ascending = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);

/** The mean and sample deviation of curves {x, y}, each interpolated within its own range. */
export function combine(curves, most = 1500) {
  let x = ascending(curves.flatMap((curve) => curve.x).filter(Number.isFinite));
  const stride = Math.ceil(x.length / most);
  x = x.filter((_, i) => i % stride === 0 || i === x.length - 1);
  const samples = x.map(() => []);
  for (const curve of curves) {
    const points = curve.x
      .map((at, i) => [at, curve.y[i]])
      .filter(([at]) => Number.isFinite(at))
      .sort((a, b) => a[0] - b[0]);
    let next = 0;
    x.forEach((at, i) => {
      while (next < points.length && points[next][0] < at) next++;
      if (next === points.length) return;
      const [[x1, y1], [x0, y0]] = [points[next], points[next - 1] ?? []];
      const y = x1 === at ? y1 : y0 + ((y1 - y0) * (at - x0)) / (x1 - x0);
      if (Number.isFinite(y)) samples[i].push(y);
    });
  }
  const total = (values) => values.reduce((a, b) => a + b, 0);
  const mean = samples.map((values) => total(values) / values.length);
  const deviation = samples.map((values, i) =>
    Math.sqrt(total(values.map((v) => (v - mean[i]) ** 2)) / Math.max(1, values.length - 1)),
  );
  return { x, mean, deviation, n: samples.map((values) => values.length) };
}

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
 * The range `whole`, unless spikes squeeze the rest, `calm`, into a third of it: then `calm` and
 * some room. Lines that are level within their noise have no shape to lose, and keep `whole`.
 */
export function fitted(whole, calm, lines) {
  const size = (range) => (range ? range[1] - range[0] : 0);
  const height = size(calm);
  if (size(whole) <= 3 * height || size(lines) <= height / 4) return whole;
  return [Math.max(whole[0], calm[0] - height / 4), Math.min(whole[1], calm[1] + height / 4)];
}

/** A range with some air around it, which is never empty. */
export function padded(range, log = false) {
  if (log) return padded((range ?? [1, 10]).map(Math.log10)).map((power) => 10 ** power);
  const [low, high] = range ?? [0, 1];
  const air =
    high - low > Math.abs(high) * 1e-12 ? high * 0.05 - low * 0.05 : Math.abs(high) * 0.1 || 1;
  return [low - air, high + air];
}

export function nearest(values, target) {
  let [best, least] = [-1, Infinity];
  values.forEach((value, i) => {
    if (Math.abs(value - target) < least) [best, least] = [i, Math.abs(value - target)];
  });
  return best;
}
