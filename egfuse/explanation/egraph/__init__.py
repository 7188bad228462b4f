"""An e-graph as people are shown it: as expressions, as a picture, as an egglog program, and what each rule did."""
