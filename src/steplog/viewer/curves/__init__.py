"""What a line chart draws, worked out from tracks: its axis, buckets, smoothing and means."""
