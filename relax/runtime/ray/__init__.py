"""The roles as Ray actors: their placement, their supervision, and the Serve router in front of the engines."""
