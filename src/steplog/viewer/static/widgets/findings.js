// What the page says of unusual series.
