"""How agents move, and what each target is worth to them. Knows nothing of graphs."""
