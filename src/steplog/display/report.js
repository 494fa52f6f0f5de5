// Draw each chart when it comes near the screen, and the rest one by one, so that all are printed.
const waiting = new Set(document.querySelectorAll(".chart"));

async function draw(chart) {
  if (!waiting.delete(chart)) return;
  await Bokeh.embed.embed_item(JSON.parse(chart.nextElementSibling.textContent), chart);
  chart.classList.add("drawn");
}

const observer = new IntersectionObserver(
  (entries) =>
    entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => draw(target)),
  { rootMargin: "300px" },
);
waiting.forEach((chart) => observer.observe(chart));

(async () => {
  for (const chart of waiting) {
    await new Promise((resume) => setTimeout(resume, 100));
    await draw(chart);
  }
})();
