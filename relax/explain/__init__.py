"""`relax explain`: finds the cause of a fault by experiment on what a run kept. Nothing here writes to the run."""
