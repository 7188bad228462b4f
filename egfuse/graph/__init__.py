"""From a user's calls to a `Fusion`, and from that to a graph of terms: tensors, array functions, files."""
