"""From a `Fusion` to a `Program`: the pipeline of all stages, its options, and tuning files."""
