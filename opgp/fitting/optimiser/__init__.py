"""Training one candidate: its parameters, its density, and Newton steps on them."""
