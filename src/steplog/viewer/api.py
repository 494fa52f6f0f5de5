"""The viewer's HTTP interface. Every route is a GET, and the page uses relative URLs only.

JSON is strict. A `num` is a number or one of the strings "NaN", "Infinity" and "-Infinity", which
JavaScript's `Number()` undoes. `x?` may be null. `p*` is a parameter that may be repeated. Times
are Unix seconds. A failure is `{"error": text}` with status 400 (a bad parameter), 401 (no token),
403 (a foreign Host), 404 (no such run, name or image) or 422 (the run cannot be read).

`./` is static/index.html, `static/FILE` a file of the page, `bokeh/bokeh.min.js` (also
`bokeh-api`, `bokeh-gl`) BokehJS. The Content-Security-Policy allows scripts from these URLs only
(none inline, no import map, no eval, so no CustomJS), inline styles, and `data:` and `blob:` images.
A token is given once as `./?token=...`, and then travels in a cookie.

api/runs ? since
    The run table, and the poll for what changed: ask each second with the last `cursor` as `since`.
    {cursor, whole, roots: [text], problems: [text], removed: [id], runs: [Run]}
    If `whole`, `runs` is all runs, newest first; otherwise only the new and changed ones.
    Run: {id, name, path, kind, status, step?, created?, updated?, attempts: [int], world_size,
          config: {dotted key: JSON value}, error?, damage: [text], version}
    `id` is the path below the root: stable, and what `run` takes. `kind` is "steplog" or the kind
    of a foreign log, whose step and config are known once something of it was asked for. `status`
    is running, finished, failed, interrupted, lost, or unreadable (`error` says why). `version`
    is text that changes whenever anything in the run does: then ask again for what is on screen.

api/summary ? name*, run* (default: all runs)
    {runs: {id: {name: {last: num, min: num?, max: num?, step, min_step?, max_step?}}}}
    `min` and `max` are over finite values. What a run lacks is left out.

api/names ? run*
    {names: [{name, type, runs: [index into the `run` parameters]}], errors: {id: text}}
    In order of first step. `type` is scalar, histogram, image or text.

api/series ? run*, name*, points=1000, x=step, x_min, x_max, attempt, cursor*
    {series: [Line]}, one for each run and name, by run and then name.
    `x` is `step`, `time`, `elapsed` (seconds since the run was created) or `series:NAME` (that
    series, interpolated at each step). `x_min` and `x_max` zoom, in the unit of `x`; one point
    beyond each end is included. `attempt` gives that attempt's own points, hidden ones too.
    Line: {run, name, error} if it cannot be read, {run, name, absent: true} if the run has no such
    numbers (or lacks the `x` series), else {run, name, cursor, from?, count, width, exact} and
    these columns, with one entry for each bucket that holds a point, in order of step:
        step, x, time       of the bucket's first point
        last_step, n        of its last point; how many points it has
        value: num          the mean of its finite values; if it has none, its last value
        low?, high?         the finite extremes, stored low and high included: the band
        low_step, high_step, low_x, high_x      where those two are
        rank                the rank that logged `high`, or -1
    and these marks, as short lists:
        nonfinite: [{step, x, value: num, rank}]   a bucket's first NaN or infinity (in `high` too)
        provisional: [{step, x, missing: [rank]}]  a bucket's first provisional point
    There are at most `points` + 2 buckets. Each spans `width` steps, a power of two, from a
    multiple of it, so runs line up. If `exact`, each is one stored point. `count` is the number
    of stored points in range.
    Live: repeat the request with each Line's `cursor`, in order (empty for none). If `from` is
    null, replace the line. Otherwise drop the buckets and marks with `step >= from`, and append.
    That covers points that a commit or a resume replaced.

api/marks ? run*, x=step
    {runs: {id: {attempts: [Attempt], events: [Event]} or {error}}}
    Attempt: {number, status, created, host?, git_commit?, world_size, trained, restart,
              start_step?, x?, last_step?, hidden, error?, dropped: {what: count}}
    `restart`: it took up training after an earlier attempt, at `start_step` (null: afresh).
    `hidden`: a later attempt may hide some of its points.
    Event: {time, step, x?, kind, message, ranks: [int], name?, stacks: {rank: text}}; the last 500.

api/logs ? run, level, rank, search, limit=200, and at most one of before, after, step
    {lines: [{id, time, step, rank, ranks: [int], level, logger, message, attempt}],
     before?, after, more, focus?}
    Lines are oldest first; by default the last ones. `level` is a least level (a name), `search`
    plain text in any case. Pass `before` back for older lines (null: there are none), and `after`
    for newer ones or to follow (`more`: some may be there now). A search through a huge log may
    answer with few lines or none, and cursors to go on from. `step` gives the lines around the
    first one at or past that step, whose id is `focus`. Ids and cursors are opaque text.

api/histograms ? run, name, points=100, bins=64, start, stop, attempt
    {count, edges: [bins + 1], steps, times, counts: [[bins] for each step], total, nonfinite,
     min: [num], max: [num], mean: [num], quantiles: {"0.05", "0.25", "0.5", "0.75", "0.95": [num]}}
    At most `points` of the `count` histograms with `start <= step < stop`, on one grid.

api/media ? run, name, points=500, start, stop, attempt
    {count, items: [{step, time, type: "text", text} or
                    {step, time, type: "image", url, width, height, caption?}]}
    At most `points` items, evenly spread, with the first and the last. `url` is relative: a PNG.

api/config ? run
    {config: the nested config}
"""
