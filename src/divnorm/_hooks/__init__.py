"""The one way to observe or change a layer, scoped by context."""
