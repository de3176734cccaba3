"""The methods, one a file, and their registry."""

from fedjax_rec.engine.interface.method import Method
from fedjax_rec.methods.calibrated_sam import CalibratedSAM
from fedjax_rec.methods.central_mf import CentralMF
from fedjax_rec.methods.closed_form import EASE, Popularity
from fedjax_rec.methods.fedalt import FedAlt, FedSim
from fedjax_rec.methods.fedapm import FedAPM
from fedjax_rec.methods.feddecomp import FedDecomp
from fedjax_rec.methods.fedmf import FedMF
from fedjax_rec.methods.fedncf import FedNCF
from fedjax_rec.methods.fedprox import FedProx
from fedjax_rec.methods.fedrecgel import FedRecGEL
from fedjax_rec.methods.local import Local
from fedjax_rec.methods.pfedclr import PFedCLR
from fedjax_rec.methods.pfedrec import PFedRec

_FEDERATED = CalibratedSAM, PFedCLR, FedRecGEL, FedDecomp, FedAPM, FedAlt, FedSim, FedProx, PFedRec, FedMF, FedNCF
METHODS: dict[str, type[Method]] = {m.name: m for m in (*_FEDERATED, Local, Popularity, EASE, CentralMF)}

__all__ = [
    "EASE",
    "METHODS",
    "CalibratedSAM",
    "CentralMF",
    "FedAPM",
    "FedAlt",
    "FedDecomp",
    "FedMF",
    "FedNCF",
    "FedProx",
    "FedRecGEL",
    "FedSim",
    "Local",
    "PFedCLR",
    "PFedRec",
    "Popularity",
]
