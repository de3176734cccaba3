"""The methods, one a file, and their registry."""

from fedjax_rec.engine.method import Method
from fedjax_rec.methods.calibrated_sam import CalibratedSAM
from fedjax_rec.methods.fedmf import FedMF
from fedjax_rec.methods.local import Local
from fedjax_rec.methods.pfedclr import PFedCLR

METHODS: dict[str, type[Method]] = {method.name: method for method in (CalibratedSAM, PFedCLR, FedMF, Local)}

__all__ = ["METHODS", "CalibratedSAM", "FedMF", "Local", "PFedCLR"]
