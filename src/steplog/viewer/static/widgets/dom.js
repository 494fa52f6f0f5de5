// Builds elements. Strings become text nodes, and no module of the page parses markup: that is
// why names, config and log lines stay text.

/** A plain object before the children holds the attributes. */
export function h(selector, ...children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") for (const k in value) element.style.setProperty(k, value[k]);
    else if (key.startsWith("aria-")) value != null && element.setAttribute(key, value);
    else if (value != null && value !== false)
      element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** Fills anew, and gives the focus back to the control with the same `data-key`. */
export function refill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(element, ...children);
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

/** Hides the element while it has no text. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** About how many letters of the page's type fit in so many pixels. */
export const letters = (pixels) => Math.max(8, Math.floor(pixels / 7));

const ICONS = {
  chevron: "M6 4l4 4-4 4",
  pin: "M6 2h4l-.5 4.5L12 9.5H4l2.5-3zM8 9.5V14",
  expand: "M9.5 2.5h4v4M13.5 2.5L9 7M6.5 13.5h-4v-4M2.5 13.5L7 9",
  theme: "M13.5 9.5A5.7 5.7 0 016.5 2.5a5.7 5.7 0 107 7z",
  help: "M5.8 5.8a2.2 2.2 0 113.3 1.9C8.4 8.1 8 8.6 8 9.5M8 12.2v.1",
};

export function icon(name) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, path] = [make("svg"), make("path")];
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export const iconButton = (name, label, onclick) =>
  h("button.icon", { title: label, "aria-label": label, onclick }, icon(name));

export const swatch = (color) => h("span.swatch", { style: { "--color": color } });

export const field = (label, control) => h("label.field", h("span", label), control);

/** A run's colour and label. */
export const who = ({ run, color, label = run.short.brief }) =>
  h("span.who", { title: `${run.label}\n${run.path}` }, swatch(color), h("span", label));

export const empty = (title, ...help) => h(".empty", h("h2", title), ...help);

/** Gives a select its [value, label] pairs. An open menu is left alone unless they changed. */
export function setOptions(select, options, value) {
  const key = JSON.stringify(options);
  if (select.optionsKey !== key)
    fill(
      select,
      options.map(([v, text]) => h("option", { value: v }, text)),
    );
  select.optionsKey = key;
  select.value = value;
}

/** A case-blind test for a regular expression, or for plain text if it is not a valid one. */
export function matcher(pattern) {
  try {
    const regex = new RegExp(pattern, "i");
    return (text) => regex.test(text);
  } catch {
    return (text) => text.toLowerCase().includes(pattern.toLowerCase());
  }
}

export function debounce(action, ms) {
  let timer;
  return (...values) => {
    clearTimeout(timer);
    timer = setTimeout(action, ms, ...values);
  };
}
