// Which cards there are, in which sections and in what order. No DOM.

import { declare, state } from "../data/state.js";
import { matcher } from "../widgets/dom.js";

const FEWEST = 5; // If the filter leaves fewer of a family, each gets a chart.

declare({ open: "" }, { step: true }); // The series in view beside its family, or scrolled to.
declare({ apart: [] }); // The families whose series also have a chart each.

const sectionOf = (name) => `${name.slice(0, Math.max(0, name.indexOf("/")))}/`;

/**
 * Gives [key, tiles] in the order of the page. A tile is one of `entries`, or stands for a family:
 * then it has the `members` that pass the filter, and one of them `beside` it.
 * `order` has a {rank} for each unusual name. If `sorted`, those get a section.
 */
export function sectionsOf(entries, filter, order, sorted) {
  const [pins, matches] = [new Set(state.pin), matcher(filter)];
  const rank = (name) => order.get(name)?.rank ?? Infinity;
  const families = familyTiles(entries, (e) => pins.has(e.family.pattern) || matches(e.name), rank);
  const sections = new Map([
    ["pinned", []],
    ["unusual", []],
  ]);
  const add = (tile, rank) => {
    const isFirst = sorted && rank < Infinity;
    const key = pins.has(tile.name) ? "pinned" : isFirst ? "unusual" : sectionOf(tile.name);
    if (!sections.has(key)) sections.set(key, []);
    sections.get(key).push({ ...tile, rank });
  };
  for (const entry of entries) {
    const { name } = entry;
    const family = families.get(entry.family);
    if (family?.members[0] === entry) add(family, family.rank);
    const isAlone = !family || state.apart.includes(family.name) || state.wide.includes(name);
    if (pins.has(name) || (isAlone && matches(name))) add(entry, rank(name));
  }
  sections.get("unusual").sort((a, b) => a.rank - b.rank);
  return [...sections]
    .filter(([, tiles]) => tiles.length)
    .sort(([a], [b]) => (a === "system/") - (b === "system/"));
}

function familyTiles(entries, passes, rank) {
  const found = new Map();
  for (const entry of entries) {
    if (!entry.family || !passes(entry)) continue;
    if (!found.has(entry.family)) found.set(entry.family, []);
    found.get(entry.family).push(entry);
  }
  const tiles = new Map();
  for (const [family, members] of found) {
    if (members.length < Math.min(FEWEST, family.names.length)) continue;
    const runs = new Set();
    for (const member of members) for (const id of member.runs) runs.add(id);
    const worst = members.reduce((a, b) => (rank(b.name) < rank(a.name) ? b : a));
    const beside = members.find(({ name }) => name === state.open) ?? worst;
    const tile = { name: family.pattern, type: "family", family, members, runs, beside };
    tiles.set(family, { ...tile, rank: rank(worst.name) });
  }
  return tiles;
}
