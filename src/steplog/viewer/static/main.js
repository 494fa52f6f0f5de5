// Puts the page together. Any change, of the state or on the server, renders the tab in sight;
// each part then works out for itself whether it has anything to do.

import { catalog, watchCatalog } from "./data/catalog.js";
import { shown, store, watchRuns } from "./data/runs.js";
import { link, onState, state, update } from "./data/state.js";
import { chartsTab } from "./tabs/charts-tab.js";
import { empty, fill, h, iconButton, setText } from "./widgets/dom.js";
import { plural } from "./widgets/format.js";
import { sidebar } from "./widgets/sidebar.js";
import { onSystemTheme, switchTheme } from "./widgets/theme.js";
import { hideTooltip } from "./widgets/tooltip.js";

// Only the first tab's code is loaded before the first chart.
const TABS = {
  charts: ["Charts", async () => chartsTab()],
  runs: ["Runs", async () => (await import("./tabs/runs-tab.js")).runsTab()],
  logs: ["Logs", async () => (await import("./tabs/logs-tab.js")).logsTab()],
  media: ["Media", async () => (await import("./tabs/media-tab.js")).mediaTab()],
  config: ["Config", async () => (await import("./tabs/config-tab.js")).configTab()],
};
const KEYS = [
  ["1 – 5", "Go to a tab"],
  ["/", "Filter or search"],
  ["t", "Light or dark"],
  ["Tab", "Move to a chart, and then:"],
  ["← →", "Read values; with Shift, 20 at a time"],
  ["+ −", "Zoom all charts"],
  ["0", "Reset the zoom"],
  ["Enter", "Open the logs at this step"],
];

const open = (tab) => update({ tab });
const buttons = Object.entries(TABS).map(([name, [label]]) =>
  h("button", { "data-tab": name, onclick: () => open(name) }, label),
);
const [roots, live] = [h("span.roots"), h("span.status")];
const [banner, welcome] = [h(".banner", { role: "alert" }), h(".welcome")];
const legend = KEYS.map(([key, text]) => [h("dt", h("kbd", key)), h("dd", text)]);
const help = h("dialog", { "aria-label": "Keys", onclick: () => help.close() });
help.append(h("h2", "Keys"), h("dl", legend));
const select = watchRuns(changed);
const runs = sidebar(select);
const main = h("main", banner, welcome);
const tabs = new Map();
let failures; // Loaded once a run has failed.
const refreshCatalog = watchCatalog(render);

document.querySelector("body > header").append(
  h("nav", { "aria-label": "Views" }, buttons),
  roots,
  live,
  iconButton("help", "Keys", () => help.showModal()),
  iconButton("theme", "Light or dark", switchTheme),
);
document.body.append(runs.element, main, help);

function renderHeader(name) {
  for (const button of buttons)
    button.setAttribute("aria-current", button.dataset.tab === name ? "page" : "false");
  const running = store.all.filter((run) => run.status === "running").length;
  setText(roots, store.roots.join(", "));
  setText(live, store.error ? "offline" : running ? `${plural(running, "run")} live` : "");
  live.className = `status ${store.error ? "failed" : "running"}`;
  const unread = Object.entries(catalog.errors).map(
    ([id, text]) => `${id} cannot be read: ${text}`,
  );
  setText(
    banner,
    [store.error && `${store.error} The page tries again by itself.`, ...store.problems, ...unread]
      .filter(Boolean)
      .join("\n"),
  );
}

function noRunsYet(folders) {
  const remote = folders[0].includes("://");
  const example = `import steplog as sl

with sl.Run(${remote ? "mirror=" : ""}${JSON.stringify(`${folders[0]}/first`)}) as run:
    sl.log_averaged("train/loss", 0.5)
    run.step()`;
  const where = h("code", folders.join(", "));
  const only = remote ? ", but only from local folders" : "";
  return empty(
    "No runs yet",
    h("p", "Nothing was found in ", where, ". A run appears here as soon as it starts:"),
    h("pre", example),
    h("p", `TensorBoard, CSV, JSON Lines and Trainer logs are shown too${only}.`),
  );
}

const notLoaded = () =>
  setText(banner, "A part of the page did not load. Reload it once the server is back.");

function render() {
  const name = Object.hasOwn(TABS, state.tab) ? state.tab : "charts";
  const any = store.all.length > 0;
  renderHeader(name);
  runs.element.hidden = !any || name === "runs";
  runs.render();
  welcome.hidden = any || !store.loaded;
  if (!welcome.hidden) fill(welcome, noRunsYet(store.roots));
  if (!tabs.has(name)) {
    tabs.set(name, null);
    TABS[name][1]().then((tab) => {
      tabs.set(name, tab);
      main.append(tab.element);
      render();
    }, notLoaded);
  }
  for (const [other, tab] of tabs) if (tab) tab.element.hidden = !any || other !== name;
  if (any) tabs.get(name)?.render();
  renderFailures(name);
}

function renderFailures(tab) {
  let entries = tab === "runs" ? [] : shown();
  const logged = tab === "logs" && store.byId.get(state.logs);
  if (logged && entries.length)
    entries = [entries.find(({ run }) => run === logged) ?? { run: logged }];
  if (failures) return failures.render(entries);
  if (failures === null || !entries.some(({ run }) => run.failure)) return;
  failures = null;
  import("./widgets/failures.js").then((module) => {
    failures = module.failures();
    banner.after(failures.element);
    render();
  }, notLoaded);
}

/** While the page follows the newest runs, its address names them, so a copied link keeps them. */
function nameRunsInLink() {
  const run = state.picked ? [] : shown().map((entry) => entry.run.id);
  if (run.length && state.tab === "logs" && state.logs && !run.includes(state.logs))
    run.push(state.logs); // Newer runs have pushed it off the charts.
  link(run.length ? { picked: true, run } : {});
}

function changed() {
  if (store.loaded) refreshCatalog();
  nameRunsInLink();
  render();
}

addEventListener("keydown", (event) => {
  const typing = event.target.matches("select, [type=search], [type=number]");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const tab = Object.keys(TABS)[event.key - 1];
  if (tab) open(tab);
  else if (event.key === "t") switchTheme();
  else if (event.key === "?") help.showModal();
  else if (event.key === "/") main.querySelector(".tab:not([hidden]) [type=search]")?.focus();
  else return;
  event.preventDefault();
});

onState((keys) => {
  if (keys.includes("tab")) hideTooltip();
  select();
  changed();
});
onSystemTheme(render);
render();
