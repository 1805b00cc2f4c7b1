"""The classic experiments of visual physiology, for any model.

The protocols are in `adaptation`, `aftereffects` and `gratings`, and `unit` makes one unit of a network into a cell
for the last. Protocols over time measure through `experiment`, start from `settling`, and return a `measurement`.
`indices` has the numbers that summarize their curves.
"""
