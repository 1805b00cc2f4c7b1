"""The study of networks that learn to cancel recurring noise (Lange 2023, Figure 3.1 and section 3.2)."""
