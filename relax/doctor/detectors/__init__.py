"""One function a signature, from a `History` to a `Finding` or None. `relax.doctor.signatures` lists them."""
