"""The audit, which finds out what a trained network does with its adaptation (Lange 2023, sections 3.2 and 3.3).

`procedure` holds `dn.audit` itself. It runs the probes of layers in `dynamics` and those of the network's answers in
`choice`, and returns the results that `findings` defines. `report` serves the command `divnorm audit`.
"""

from divnorm.lab.audit.findings import Audit, Finding
from divnorm.lab.audit.procedure import audit

__all__ = ["Audit", "Finding", "audit"]
