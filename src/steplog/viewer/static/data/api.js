// Asks the server. URLs are relative, so the page works below any path prefix.

export async function get(route, params = {}, signal = undefined) {
  const query = new URLSearchParams();
  for (const [key, value] of Object.entries(params)) {
    for (const item of [value].flat()) if (item != null) query.append(key, item);
  }
  let response;
  try {
    response = await fetch(`api/${route}?${query}`, { signal });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The server does not answer.");
  }
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The server answered with status ${response.status}.`);
}

/** Wraps `job` so that it never overlaps itself: calls during a run ask for one more run. */
export function serial(job) {
  let [busy, again] = [false, false];
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        await job();
      }
    } finally {
      busy = false;
    }
  };
}
