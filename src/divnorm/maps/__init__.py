"""Map a spatial model's responses over whole images.

`respond.py` holds `dn.respond`. It computes its maps with `tiling.py`, or approximates them with `preview.py`.
`pictures.py` draws maps, and `folders.py` writes them to disk for the command `divnorm respond`.
"""
