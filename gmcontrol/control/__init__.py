"""Where dynamics and inference meet: `u_a = Σ_s p_a(s) u_a(s)`."""
