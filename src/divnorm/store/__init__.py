"""Save and load models, and write files safely. A file holds numbers and JSON, and never names code to import."""
