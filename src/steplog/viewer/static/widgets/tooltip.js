// The page's one tooltip, kept inside the window.

import { fill, h } from "./dom.js";

const element = h(".tooltip", { role: "status", hidden: true });
document.body.append(element);

export function showTooltip(x, y, ...content) {
  fill(element, ...content).hidden = false;
  const { width, height } = element.getBoundingClientRect();
  const left = x + 18 + width < innerWidth ? x + 18 : Math.max(4, x - 18 - width);
  const top = Math.max(4, Math.min(y + 14, innerHeight - height - 8));
  element.style.transform = `translate(${Math.round(left)}px, ${Math.round(top)}px)`;
}

export function hideTooltip() {
  element.hidden = true;
}
