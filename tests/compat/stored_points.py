import steplog as sl


def points(folder):
    """A run's points as {name: {step: value}}."""
    run = sl.open_run(folder)
    series = [run.series(name) for name in run.names() if not name.startswith("system/")]
    return {s.name: dict(zip(s.steps.tolist(), s.values.tolist(), strict=True)) for s in series}
