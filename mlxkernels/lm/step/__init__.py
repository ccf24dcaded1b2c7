"""Records a model's decoding step once, on a CPU, and replays it without the model's Python."""
