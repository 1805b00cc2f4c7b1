"""Read data sets, image files and tables. `divnorm.stimuli` exports the readers that are public."""
