"""One function per signature, from a `History` to a `Finding` or None. `relax.doctor.signatures` lists them."""
