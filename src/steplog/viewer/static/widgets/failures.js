// The failures of the runs in sight, above the tab: where each happened, and its traceback.

import { showLogs } from "../data/state.js";
import { fill, h, who } from "./dom.js";
import { loadStyles } from "./styles.js";

await loadStyles("logs");

export function failures() {
  const element = h("section.failures", { "aria-label": "Failed runs" });
  const chosen = new Map(); // By run: whether the user has opened or closed its traceback.
  const makeRoom = () => element.classList.toggle("open", element.querySelector("[open]") !== null);
  let drawn;

  function item(entry, isAlone) {
    const { run } = entry;
    const { where, summary, step, attempt } = run.failure;
    const open = chosen.get(run.id) ?? isAlone;
    const trace = h("pre", { tabindex: 0, "aria-label": "Traceback" }, run.error.trimEnd());
    const toLogs = () => showLogs(run, step ?? "", attempt);
    const heading = h(
      "summary",
      { onclick: () => chosen.set(run.id, !details.open) },
      who(entry),
      h("strong", `Error ${where}`),
      h("span.what", { title: summary }, summary),
    );
    const ontoggle = () => {
      makeRoom();
      trace.scrollTo(0, trace.scrollHeight); // Its end, with the call that raised, says the most.
    };
    const details = h("details", { open, ontoggle }, heading, trace);
    return h(".failure", details, h("button.link", { onclick: toLogs }, "Log lines"));
  }

  return {
    element,
    render(entries) {
      const failed = entries.filter(({ run }) => run.failure);
      const isAlone = entries.length === 1;
      const looks = failed.map(({ run, color }) => [run.id, run.short.brief, run.failure, color]);
      // A live run must not undo a selection of text.
      const key = JSON.stringify([looks, isAlone]);
      if (key === drawn) return;
      drawn = key;
      element.hidden = !failed.length;
      fill(
        element,
        failed.map((entry) => item(entry, isAlone)),
      );
      makeRoom();
    },
  };
}
