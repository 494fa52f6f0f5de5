// A stylesheet that the first chart does not need is loaded by the module that does.

/** Loads styles/`name`.css. Await it at the top of a module, so that nothing shows unstyled. */
export function loadStyles(name) {
  const href = `static/styles/${name}.css`;
  return new Promise((onload, onerror) => {
    const attributes = { rel: "stylesheet", href, onload, onerror };
    document.head.append(Object.assign(document.createElement("link"), attributes));
  });
}
