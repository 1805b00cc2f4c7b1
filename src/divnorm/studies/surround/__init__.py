"""The study of surround suppression as inference in models of natural images (Fei & Pitkow, Figure 1C to E)."""
