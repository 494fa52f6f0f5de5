"""Spikes and divergences of losses and gradient norms, and the layer in which they began.

`baseline` says what is usual for a series, `course` follows one series against that, and `detector`
makes one finding of what several series show. None has a thread or reads a clock. `health` feeds
the detector while a run trains, and `stored` feeds it from a run's folder.
"""
