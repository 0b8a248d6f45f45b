"""The part that runs on Ray: placement, actors, Serve fronts, and the loop that drives them."""
