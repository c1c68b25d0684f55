"""Marginals of p(s) ∝ w(s) Π_a Z_a(s_a), by a choice of backends. Knows nothing of motion."""
