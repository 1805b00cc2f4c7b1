"""The study of attention as inference in a lattice of gates, which the discussion of Fei & Pitkow proposes."""
