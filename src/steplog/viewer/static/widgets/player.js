// A stored file as a picture, a sound or a video, above its caption.

import { h } from "./dom.js";

const COARSE = 128; // A narrower picture is enlarged without smoothing.

function element({ url, caption }, kind, about) {
  const download = () => h("a", { href: url, download: true }, "Download it");
  const onerror = ({ target }) =>
    (target.closest(".frame") ?? target).replaceWith(
      h("p.muted", "This file cannot be read, or this browser cannot play it. ", download()),
    );
  if (kind === "image") {
    const onload = ({ target }) => target.classList.toggle("coarse", target.naturalWidth < COARSE);
    const picture = h("img", { src: url, alt: caption || about, loading: "lazy", onerror, onload });
    return h("a.frame", { href: url, target: "_blank" }, picture);
  }
  const attributes = {
    src: url,
    controls: true,
    preload: "metadata",
    "aria-label": about,
    onerror,
  };
  if (kind === "audio") return h("audio", attributes);
  return kind === "video" ? h(".frame", h("video", attributes)) : h("p.muted", download());
}

/** A long caption is cut to two lines, and a click shows all of it. */
export function player(file, about) {
  const onclick = ({ target }) => target.classList.toggle("whole");
  const { caption } = file;
  const [kind] = file.content.split("/");
  return h(
    `.player.of-${kind}`,
    element(file, kind, about),
    caption && h("small", { title: caption, onclick }, caption),
  );
}
