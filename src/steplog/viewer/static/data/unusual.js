// Which series of the shown runs are unusual, as the server ranks them.
