from divnorm.devices import default_device as default_device  # SHIM
from divnorm.sweeps.cells import train_and_score as train_and_score  # SHIM
