"""Records a model's decoding step once, and replays it without the model's Python.

docs/architecture.md follows a token through these modules. They are built so for these reasons:

- On a CPU a replay computes at once, and is no lazy primitive. Python's reference counts then tell
  whether anything else holds a cache's array, so it is written in place or copied first. MLX would
  also spend time on each of a lazy primitive's hundred outputs.
- A layer gets its keys as an object that only attention can read, so one recording serves a cache
  of any length. A model that reads its keys itself is recorded for the cache's present capacity,
  with a mask. Its spare keys hold wrong values during the comparison, so a missing mask shows.
- On Metal every model is recorded for a capacity. `mx.compile` cannot cut a function at its
  attention, and our kernels have fixed shapes.
- Only a sharded step is not compared with the model's own, since a collective must run once in
  every process.
"""
